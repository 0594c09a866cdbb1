from fpn_trt.cli import run_program

run_program()
