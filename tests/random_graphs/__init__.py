"""Random valid graphs, partitioned in random ways and compared with ONNX Runtime.

`make test-random` compares 100,000 partitions, and `make test-random ARGS=466` tries graph 466 alone. A failure is
shrunk and saved under build/findings, with its options and inputs. To cover another operator, add a recipe to
arithmetic.py or movement.py; fusions.py has the patterns that ONNX Runtime rewrites.
"""
