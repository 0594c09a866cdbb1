"""Users' files: photographs, configs and COCO's formats."""
