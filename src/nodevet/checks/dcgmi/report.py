"""Reads the JSON of `dcgmi diag`, as DCGM 3.1 to 4.6 write it, into one form."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from nodevet.checks.vendor.documents import find_objects

MAX_GPU_ID = 255  # DCGM writes "no GPU" as -1, or as a blank value near 2**31 or 2**32
_TITLES = ("DCGM Diagnostic", "DCGM GPU Diagnostic")
_NAMED_GPU = re.compile(r"\bGPU (\d{1,3})\b")


class DiagError(NamedTuple):
    text: str
    id: int = 0  # 0 before DCGM 3.3
    category: int = 0
    severity: int = 0


class DiagResult(NamedTuple):
    """What a test says about one GPU, about something else, or about all that it tested."""

    status: str  # in lower case
    gpu: int | None = None  # DCGM's id
    other: str = ""  # such as "CPU 0"
    errors: tuple[DiagError, ...] = ()
    info: str = ""


class DiagTest(NamedTuple):
    name: str
    is_software: bool  # it only reads settings and counters
    results: list[DiagResult]


class DiagReport(Struct):
    """All that one run of `dcgmi` printed, with every iteration."""

    tests: list[DiagTest] = []
    serials: dict[int, str] = {}  # by DCGM's id
    version: str = ""
    runtime_error: str = ""
    is_whole: bool = True


class _JsonWarning(Struct):
    warning: str = ""
    warnings: str = ""  # the key in the deployment tests of 3.3
    error_id: int | None = None
    error_category: int | None = None
    error_severity: int | None = None


class _JsonResult(Struct):
    status: str = ""
    entity_group: str = "GPU"
    entity_id: int | None = None
    gpu_id: int | str | None = None
    gpu_ids: int | str | list[int] | None = None
    warnings: str | list[_JsonWarning | str | None] | None = None
    info: str | list[str | None] | None = None


class _JsonTest(Struct):
    name: str = "a test"
    results: list[_JsonResult | None] | None = None
    test_summary: _JsonResult | None = None


class _JsonCategory(Struct):
    category: str = ""
    tests: list[_JsonTest | None] | None = None


class _JsonBody(Struct):
    test_categories: list[_JsonCategory | None] | None = None
    runtime_error: str = ""


class _JsonEntity(Struct):
    entity_id: int = -1
    serial_num: str = ""


class _JsonEntityGroup(Struct):
    entity_group: str = ""
    entities: list[_JsonEntity] = []


class _JsonMetadata(Struct):
    version: str = ""


class _JsonHead(Struct):
    version: str = ""  # 3.x
    serials: dict[int, str] | None = field(name="GPU Device Serials", default=None)
    metadata: _JsonMetadata | None = None  # 4.x
    entity_groups: list[_JsonEntityGroup] | None = None
    iterations: list[dict[str, Any] | None] | None = None


def read_report(output: str) -> DiagReport:
    found = find_objects(output, r'"(DCGM |iterations|Overall Result)')
    report = DiagReport(is_whole=not found.has_damage)
    for document in found.objects:
        _add_document(report, document)
    return report


def _add_document(report: DiagReport, document: dict[str, Any]) -> None:
    title = next((title for title in _TITLES if title in document), None)
    if not (title or "iterations" in document):
        return
    try:
        head = msgspec.convert(document, _JsonHead, strict=False)
        body = msgspec.convert(document[title] if title else {}, _JsonBody, strict=False)
    except msgspec.ValidationError as error:
        report.runtime_error = report.runtime_error or f"its report has an unknown form: {error}"
        return
    for iteration in filter(None, head.iterations or ()):
        _add_document(report, iteration)
    report.runtime_error = report.runtime_error or body.runtime_error.strip()
    report.version = (head.metadata or head).version or report.version
    report.serials |= head.serials or {}
    for group in head.entity_groups or ():
        report.serials |= {each.entity_id: each.serial_num for each in group.entities if group.entity_group == "GPU"}
    for category in filter(None, body.test_categories or ()):
        for test in filter(None, category.tests or ()):
            is_software = category.category.lower() in ("deployment", "software") or test.name == "software"
            report.tests.append(DiagTest(test.name, is_software, _read_results(test, is_software)))


def _read_results(test: _JsonTest, is_software: bool) -> list[DiagResult]:
    results = [each for result in filter(None, test.results or ()) for each in _read_result(result, is_software)]
    if summary := test.test_summary:
        status, seen = summary.status.lower(), {error for result in results for error in result.errors}
        errors = [error for error in _read_errors(summary) if error not in seen]  # from 4.5 it repeats them all
        results += [DiagResult(status, _find_named_gpu(error), errors=(error,)) for error in errors]
        is_unexplained = all(each.status in ("pass", "skip") and not each.errors for each in results)
        if not results or (status in ("fail", "warn") and is_unexplained):
            results.append(DiagResult(status))
    # An error that names one GPU can be copied to the results of all.
    owners = {error: each.gpu for each in results for error in each.errors if each.gpu == _find_named_gpu(error)}
    return [
        each._replace(errors=tuple(error for error in each.errors if owners.get(error) in (None, each.gpu)))
        for each in results
    ]


def _read_result(result: _JsonResult, is_software: bool) -> Iterator[DiagResult]:
    status, errors = result.status.lower(), _read_errors(result)
    info = result.info if isinstance(result.info, str) else "\n".join(filter(None, result.info or ()))
    if result.entity_id is not None and result.entity_group != "GPU":
        yield DiagResult(status, None, f"{result.entity_group} {result.entity_id}", errors)
        return
    given = next((each for each in (result.entity_id, result.gpu_id, result.gpu_ids) if each is not None), "")
    gpus = [gpu for gpu in map(int, re.findall(r"-?\d{1,20}", str(given))) if 0 <= gpu <= MAX_GPU_ID]
    if is_software and result.entity_id is None and errors and len(gpus) < 2:
        # DCGM 3 has one result for all GPUs, and its `gpu_id` is that of the last error.
        for error in errors:
            gpu = _find_named_gpu(error)
            yield DiagResult(status, gpus[0] if gpu is None and gpus and error is errors[-1] else gpu, errors=(error,))
    elif gpus:
        yield from (DiagResult(status, gpu, errors=errors, info=info if len(gpus) == 1 else "") for gpu in gpus)
    else:
        yield DiagResult(status, errors=errors)


def _read_errors(result: _JsonResult) -> tuple[DiagError, ...]:
    warnings = [result.warnings] if isinstance(result.warnings, str) else result.warnings or []
    entries = [_JsonWarning(each) if isinstance(each, str) else each for each in warnings if each]
    return tuple(
        DiagError(
            " ".join((each.warning or each.warnings).split()),
            each.error_id or 0,
            each.error_category or 0,
            each.error_severity or 0,
        )
        for each in entries
    )


def _find_named_gpu(error: DiagError) -> int | None:
    named = _NAMED_GPU.search(error.text)
    return int(named[1]) if named else None
