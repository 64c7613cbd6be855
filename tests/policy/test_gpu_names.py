"""The names by which a job's environment gives its GPUs."""

import pytest
from timeline import GPU0, GPU1, Node, fail, ok, terms

from nodevet import policy

GOOD, BAD = "GPU-5d1c7e02-8a4b-4c1e-9f30-000000000000", "GPU-5d9a0b11-8a4b-4c1e-9f30-111111111111"
GOOD_AMD, BAD_AMD = "GPU-00c1a2b3d4e5f607", "GPU-9f8e7d6c5b4a3921"
SPELLINGS = [
    "{index}",
    " {index} ",
    "{index}:1",
    "{uuid}",
    "{uuid:.7}",
    "MIG-{uuid}/7/0",
    "nvidia.com/gpu={index}",
    "nvidia.com/gpu={index}:0",
    "nvidia.com/gpu={uuid}",
    "k8s.device-plugin.nvidia.com/gpu={uuid}",
    "gpu:{index}",
    "gpu:{address}",
    "{address}.0",
]


def verdict_of(*findings):
    node = Node(gpu=terms())
    node.sees("gpu", *findings)
    return node.verdict


def is_refused(verdict, *names):
    refused = not policy.admit(verdict, names)
    assert bool(policy.disruptions(verdict, names)) == refused
    return refused


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("good", "bad"), [(GOOD, BAD), (GOOD_AMD, BAD_AMD)], ids=["nvidia", "amd"])
def test_a_job_is_refused_only_for_its_own_gpu(spelling, good, bad):
    verdict = verdict_of(ok(GPU0, uuid=good), fail(GPU1, uuid=bad))
    assert not is_refused(verdict, spelling.format(index=0, uuid=good, address="0000:3B:00"))
    assert is_refused(verdict, spelling.format(index=1, uuid=bad, address="0000:5E:00"))


@pytest.mark.parametrize(
    "name",
    [
        "7",
        "7:0",
        "",
        "all",
        "void",
        "GPU-",
        "GPU-5d",
        "GPU-f",
        "MIG-5d1c",
        "nvidia.com/gpu=all",
        "x.com/nic=0",
        "ib:a/1",
    ],
)
def test_a_name_that_fits_no_gpu_or_several_may_mean_the_bad_one(name):
    assert is_refused(verdict_of(ok(GPU0, uuid=GOOD), fail(GPU1, uuid=BAD)), "0", name)


def test_a_whole_uuid_is_no_prefix_of_another():
    assert not is_refused(verdict_of(ok(GPU0, uuid="GPU-1"), fail(GPU1, uuid="GPU-10")), "GPU-1")


def test_beside_nvidias_gpus_an_index_may_mean_one_of_amds():
    verdict = verdict_of(ok(GPU0, uuid=GOOD), fail("gpu:0000:c1:00", uuid=BAD_AMD))
    assert is_refused(verdict, "0")
    assert not is_refused(verdict, GOOD)
