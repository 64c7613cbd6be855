"""Our calls to the API server. Each has a deadline, and raises `KubernetesError`."""

import asyncio
import contextlib
import os
import random
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
import msgspec
from lightkube import ConfigError, KubeConfig
from lightkube.config import client_adapter

from nodevet import __version__
from nodevet.runtime.threads import in_thread
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.objects import KubeNode, ObjectList, Pod
from nodevet.schedulers.kubernetes.options import KubernetesOptions

FORBIDDEN, NOT_FOUND, CONFLICT, INVALID, TOO_MANY = 403, 404, 409, 422, 429
PAGE = 250  # objects
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
WATCH_FOR = 300  # seconds, and up to as many again
T = TypeVar("T")


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _ApiStatus(msgspec.Struct):
    message: str = ""


class _GroupVersion(msgspec.Struct):
    groupVersion: str


class _ApiGroup(msgspec.Struct):
    versions: list[_GroupVersion] = []  # the most stable first


class _ApiResource(msgspec.Struct):
    name: str


class _ApiResourceList(msgspec.Struct):
    resources: list[_ApiResource] | None = None


class ApiServer:
    """A client of the API server, by default for one Node and its pods.

    lightkube only finds the credentials. Its typed objects would drop fields that it doesn't know from others' taints.
    """

    def __init__(self, node: str, options: KubernetesOptions) -> None:
        self.name = node.lower()  # as the kubelet registers a host name
        self._options = options
        self._client: httpx2.AsyncClient | None = None

    async def node(self, other: str = "") -> KubeNode:
        try:
            return await self._call("GET", f"nodes/{quote(other or self.name, safe='')}", KubeNode)
        except KubernetesError as error:
            if error.status == NOT_FOUND and not other:
                raise KubernetesError(f"Kubernetes has no Node named {self.name}; set agent.node to its name") from None
            raise

    async def watch(self) -> AsyncIterator[KubeNode]:
        """Yields the Node now, and after each change, for some minutes."""
        seconds = random.randint(WATCH_FOR, 2 * WATCH_FOR)
        query = {"watch": "1", "fieldSelector": f"metadata.name={self.name}", "timeoutSeconds": str(seconds)}
        client, timeout = await self._connect(), httpx2.Timeout(self._options.timeout, read=seconds + 30)
        with self._translating_errors():
            async with client.stream("GET", "api/v1/nodes", params=query, timeout=timeout) as response:
                await self._raise_for_status(response)
                async for line in response.aiter_lines():
                    change = msgspec.json.decode(line, type=_WatchEvent)
                    if change.type not in ("ADDED", "MODIFIED"):
                        return
                    yield msgspec.json.decode(change.object, type=KubeNode)

    async def patch_node(self, patch: dict[str, Any], other: str = "") -> KubeNode:
        path = f"nodes/{other or self.name}{'/status' if 'status' in patch else ''}"
        return await self._call("PATCH", path, KubeNode, patch)

    async def objects(self, path: str, kind: type[T], **query: str) -> AsyncIterator[T]:
        """Yields a list of any length, which it reads page by page. The server keeps it for only a few minutes."""
        query["limit"] = str(PAGE)
        while True:
            page = await self._call("GET", path, ObjectList[kind], **query)  # type: ignore[valid-type]
            for item in page.items or ():
                yield item
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    async def find_resource(self, group: str, resource: str) -> str | None:
        """The path of a resource, in whichever version the server has it. Asking takes no right."""
        try:
            for version in (await self._call("GET", f"/apis/{group}", _ApiGroup)).versions:
                served = await self._call("GET", f"/apis/{version.groupVersion}", _ApiResourceList)
                if any(each.name == resource for each in served.resources or ()):
                    return f"/apis/{version.groupVersion}/{resource}"
        except KubernetesError as error:
            if error.status != NOT_FOUND:
                raise
        return None

    async def create(self, path: str, body: object) -> None:
        await self._call("POST", path, msgspec.Raw, body)

    async def delete(self, path: str) -> None:
        """Does nothing if the object has gone."""
        try:
            await self._call("DELETE", path, msgspec.Raw)
        except KubernetesError as error:
            if error.status != NOT_FOUND:
                raise

    async def create_event(self, event: dict[str, Any]) -> None:
        await self._call("POST", "namespaces/default/events", msgspec.Raw, event)

    async def pods(self, *, cached: bool = False, finished: bool = False) -> list[Pod]:
        """The pods on this node; the `finished` ones too, if asked. A `cached` list is cheap, but may be stale."""
        fields = f"spec.nodeName={self.name}" + ("" if finished else f",{UNFINISHED}")
        if not cached:
            return [pod async for pod in self.objects("pods", Pod, fieldSelector=fields)]
        return (await self._call("GET", "pods", ObjectList[Pod], fieldSelector=fields, resourceVersion="0")).items or []

    async def set_condition(self, pod: Pod, condition: dict[str, str], *, if_unchanged: bool = False) -> bool:
        """Returns False if the pod has gone or another has its name; with `if_unchanged`, also if it has changed."""
        version = {"resourceVersion": pod.metadata.resourceVersion} if if_unchanged else {}
        patch = {"metadata": {"uid": pod.metadata.uid, **version}, "status": {"conditions": [condition]}}
        try:
            await self._call("PATCH", "namespaces/{}/pods/{}/status".format(*pod.key), msgspec.Raw, patch)
        except KubernetesError as error:
            if error.status in (NOT_FOUND, CONFLICT) or (error.status == INVALID and "metadata.uid" in str(error)):
                return False
            raise
        return True

    async def evict(self, pod: Pod) -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": pod.metadata.namespace, "name": pod.metadata.name},
            "deleteOptions": {"preconditions": {"uid": pod.metadata.uid}},  # a StatefulSet reuses the name elsewhere
        }
        await self._call("POST", "namespaces/{}/pods/{}/eviction".format(*pod.key), msgspec.Raw, eviction)

    async def is_allowed(self, verb: str, resource: str) -> bool:
        """`resource` is spelled as for `kubectl auth can-i`: `nodes/status`, or `resourceslices.resource.k8s.io`."""
        whole, _, part = resource.partition("/")
        kind, _, group = whole.partition(".")
        what = {"verb": verb, "resource": kind, "subresource": part, "namespace": "default" if kind == "events" else ""}
        review = {
            "spec": {"resourceAttributes": what | {"group": group} | ({"name": self.name} if kind == "nodes" else {})}
        }
        answer = await self._call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", dict, review)
        return bool(answer["status"]["allowed"])

    async def aclose(self) -> None:
        if client := self._client:
            self._client = None
            await client.aclose()

    async def _call(self, method: str, path: str, into: type[T], body: object = None, **query: str) -> T:
        client = await self._connect()
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": kind}
        url = path if path.startswith("/") else f"/api/v1/{path}"
        content = None if body is None else msgspec.json.encode(body)
        with self._translating_errors():
            async with asyncio.timeout(self._options.timeout):
                response = await client.request(method, url, params=query, content=content, headers=headers)
                await self._raise_for_status(response)
            return msgspec.json.decode(response.content, type=into)

    async def _raise_for_status(self, response: httpx2.Response) -> None:
        if response.is_success:
            return
        status, body, wait = response.status_code, await response.aread(), response.headers.get("Retry-After", "")
        try:
            why = msgspec.json.decode(body, type=_ApiStatus).message
        except msgspec.DecodeError:
            why = body[:200].decode(errors="replace")
        if status == 401:  # a kubeconfig's certificate or token may have been renewed
            await self.aclose()
        retry_after = min(float(wait), 300) if wait.isdecimal() else 0
        raise KubernetesError(f"the API server answered {status}: {why}", status, retry_after)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, httpx2.TimeoutException):
            raise KubernetesError(f"the API server did not answer within {self._options.timeout}") from None
        except (httpx2.HTTPError, OSError, ConfigError) as error:
            raise KubernetesError(f"cannot reach the API server: {error or type(error).__name__}") from None
        except msgspec.DecodeError as error:
            raise KubernetesError(f"the API server's answer makes no sense: {error}") from None

    async def _connect(self) -> httpx2.AsyncClient:
        if not self._client:
            client = await in_thread(self._new_client)
            self._client = self._client or client
        return self._client

    def _new_client(self) -> httpx2.AsyncClient:
        file = self._options.kubeconfig or os.environ.get("KUBECONFIG", "").split(os.pathsep)[0]
        if not file and "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise KubernetesError(
                "no credentials for Kubernetes: not in a pod, and neither KUBECONFIG nor kubeconfig is set"
            )
        try:
            found = (KubeConfig.from_file(file) if file else KubeConfig.from_service_account()).get()
            assert found
            client = client_adapter.AsyncClient(found, client_adapter.ConnectionParams(httpx2.Timeout(None)))
        except Exception as error:  # it raises whatever a wrong file leads it into
            where = file or "the pod's service account"
            raise KubernetesError(f"cannot use {where} as credentials for Kubernetes: {_why_unusable(error)}") from None
        client.headers["User-Agent"] = f"nodevet/{__version__}"
        return client


def _why_unusable(error: Exception) -> str:
    """What is wrong with a kubeconfig. A YAML error's own text quotes the line, which may hold a token."""
    if isinstance(error, ConfigError | OSError):
        return str(error)
    if isinstance(error, UnicodeError):
        return "it is not text in this locale's encoding; save it as UTF-8, and use a UTF-8 locale"
    if mark := getattr(error, "problem_mark", None):
        return f"it is not valid YAML at line {mark.line + 1}"
    return f"it is not valid: it must have clusters, contexts and users ({type(error).__name__})"
