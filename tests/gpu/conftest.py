import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported
os.environ.setdefault("ONNXSHARD_TEST_PROVIDER", "CUDA")


def pytest_configure():
    from cuda_harness import configure_environment

    configure_environment()
