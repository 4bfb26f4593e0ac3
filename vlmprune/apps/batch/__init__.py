"""`vlmprune run --each`: one answer for each image, video or page. Start at run.py."""
