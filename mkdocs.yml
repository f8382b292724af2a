site_name: shardstream
site_dir: build/site
use_directory_urls: false  # So that the site also opens from a folder.
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
hooks: [tools/site_pages.py]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
validation:
  anchors: warn
nav:
  - Starting: [index.md, installing.md, migrating.md]
  - Images:
      [photos.md, augmentation.md, detection.md, segmentation.md, table-recognition.md, recipes.md]
  - Other data: [language-models.md, tabular-data.md, sound-and-video.md, long-recordings.md]
  - Bringing data in: [parquet.md, converting.md, converting-tables.md, writing.md, editing.md]
  - Shaping batches: [selecting.md, batching.md, shuffling.md]
  - Clusters: [distributed.md, frameworks.md, storage.md]
  - Looking things up: [reference.md, performance.md, format.md]
  - Development: [contributing.md, architecture.md]
