"""Images, sounds or videos as files in folders."""
