"""Four stand-in GPUs, and a test that reports made-up speeds for them."""

SPEEDS = (640, 645, 635, 540)


def one_gpu_is_slow(node):
    del node.gpus.gpus[len(SPEEDS) :]
    node.gpus.write()
    node.agent.check("gpu", "gpu")
    gemm = {"name": "gemm", "unit": "TFLOP/s", "better": "higher"}
    node.agent.switch("bench", groups=["deep"]).finds(
        *(
            {"outcome": "pass", "subject": node.gpus.subject(index), "measurements": [gemm | {"value": speed}]}
            for index, speed in enumerate(SPEEDS)
        )
    )
    node.agent.start()
