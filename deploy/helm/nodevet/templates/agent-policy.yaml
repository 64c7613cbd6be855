{{- /* RBAC can't say "its own node". From 1.30 on, a pod's token names its node, and a policy can compare. */}}
{{- define "agent.policy" }}
failurePolicy: Fail
matchConditions:
  - name: the-agent
    expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "agent.name" . }}"
variables:
  - name: own
    expression: request.userInfo.?extra["authentication.kubernetes.io/node-name"].orValue([])
{{- end }}

{{- if and .Values.agent.admissionPolicy (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}
{{- $name := include "agent.name" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  {{- include "agent.policy" . | trim | nindent 2 }}
    {{- if include "agent.marksPeers" . }}
    # On another node, an agent may only set or remove a peer mark, on a pod of a job.
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - name: inJob
      expression: >-
        variables.old.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == "Job")
        || ["jobset.sigs.k8s.io/jobset-name", "training.kubeflow.org/job-name", "kueue.x-k8s.io/pod-group-name"]
        .exists(key, key in variables.old.metadata.?labels.orValue({}))
    # A patch of the status can change labels and finalizers too.
    - name: restIsSame
      expression: >-
        [[variables.new.metadata, variables.old.metadata], [variables.old.metadata, variables.new.metadata],
        [variables.new.status, variables.old.status], [variables.old.status, variables.new.status]]
        .all(pair, pair[0].all(key, key in ["managedFields", "conditions"] || (key in pair[1] && pair[0][key] == pair[1][key])))
        && variables.new.status.?conditions.orValue([]).filter(each, each.type != "NodevetFault")
        == variables.old.status.?conditions.orValue([]).filter(each, each.type != "NodevetFault")
    - name: onlyPeerMark
      expression: >-
        variables.old.status.?conditions.orValue([]).all(each, each.type != "NodevetFault"
        || each.?status.orValue("") != "True" || each.?reason.orValue("") == "FaultOfPeer")
        && variables.new.status.?conditions.orValue([]).all(each, each.type != "NodevetFault"
        || (each.?reason.orValue("") == "FaultOfPeer" && size(each.?message.orValue("")) <= 2000))
    {{- end }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status, pods/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
  validations:
    - expression: >-
        (request.resource.resource == "nodes" ? request.name
        : request.resource.resource == "pods" ? dyn(oldObject).spec.?nodeName.orValue("")
        : dyn(object).involvedObject.?kind.orValue("") == "Node" ? dyn(object).involvedObject.?name.orValue("")
        : "") in variables.own
        {{- if include "agent.marksPeers" . }}
        || (request.resource.resource == "pods" && variables.inJob && variables.onlyPeerMark && variables.restIsSame)
        {{- end }}
      message: nodevet's agent may change only its own node and that node's pods{{ if include "agent.marksPeers" . }}, and the peer marks of jobs' pods{{ end }}
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
# A rule that selected every device, with NoExecute, would end every pod that has a claim.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-devices
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  {{- include "agent.policy" . | trim | nindent 2 }}
    - name: rule
      expression: 'dyn(request.operation == "DELETE" ? oldObject : object)'
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [devicetaintrules]}
  validations:
    - expression: >-
        variables.rule.metadata.?annotations["nodevet.io/node"].orValue("") in variables.own
        && variables.rule.spec.?deviceSelector.pool.orValue("") in variables.own
        && variables.rule.spec.taint.effect == "NoSchedule"
      message: nodevet's agent may taint only the devices of its own node, and only with NoSchedule
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-devices
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}-devices
  validationActions: [Deny]
{{- if include "agent.evicts" . }}
---
# An Eviction names its pod but no node, so the pods of its namespace are this policy's parameters.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-eviction
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  {{- include "agent.policy" . | trim | nindent 2 }}
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  validations:
    - expression: params.metadata.name != request.name || params.spec.?nodeName.orValue("") in variables.own
      message: nodevet's agent may evict only the pods of its own node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-eviction
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}-eviction
  validationActions: [Deny]
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
{{- end }}
{{- end }}
