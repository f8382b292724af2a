"""`Transform`: torchvision's transforms, run by the compiled core while an image is decoded."""
