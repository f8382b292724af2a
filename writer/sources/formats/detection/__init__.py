"""COCO, Pascal VOC and YOLO."""
