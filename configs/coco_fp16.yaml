# torchvision's Faster R-CNN with its COCO weights, which are downloaded once.
#   fpn-trt export --config coco_fp16
model: fasterrcnn_resnet50_fpn
weights: DEFAULT
output: coco.fpn
precision: fp16
