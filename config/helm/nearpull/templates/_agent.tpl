{{/* The agent's container, its part of nearpull.toml, and the volumes that only it has. */}}

{{- define "nearpull.agentSettings" -}}
agent:
  warm_namespaces: {{ toJson .Values.warm.namespaces }}
  warm_refresh: {{ quote .Values.warm.refresh }}
  {{- if .Values.warm.runtime }}
  warm_runtime: true
  runtime_socket: /run/runtime/{{ include "nearpull.runtimeSocket" . | base }}
  {{- end }}
  taint_key: {{ quote .Values.taint.key }}
  taint_stall_timeout: {{ quote .Values.taint.stallTimeout }}
  taint_timeout: {{ quote .Values.taint.timeout }}
  taint_while_warming: {{ .Values.taint.whileWarming }}
  {{- if .Values.peers.enabled }}
  peer_service: {{ include "nearpull.name" . }}-peers
  {{- end }}
{{- if .Values.peers.enabled }}
peers:
  tls_dir: /etc/nearpull/peer
  private: {{ .Values.peers.private }}
  {{- if .Values.peers.tagsInOutage }}
  tags_in_outage: true
  {{- end }}
  {{- with .Values.peers.bandwidth }}
  bandwidth: {{ quote . }}
  {{- end }}
{{- end }}
{{- include "nearpull.unpackSettings" . }}
{{- include "nearpull.prefetchSettings" . }}
{{- end }}

{{- define "nearpull.runtimeSocket" -}}
{{ .Values.warm.runtimeSocket | default (ternary "/run/crio/crio.sock" "/run/containerd/containerd.sock" (eq .Values.runtime.kind "crio")) }}
{{- end }}

{{- define "nearpull.agent" -}}
{{- $waitsForGuard := and .Values.peers.enabled .Values.guard.enabled -}}
- name: agent
  {{- include "nearpull.image" . | nindent 2 }}
  args:
    - agent
    - {{ include "nearpull.configFlag" . }}
    - --heartbeat=/run/agent/heartbeat
    - --prepare-for=65532
    - --prepared={{ include "nearpull.preparedFile" . }}
    {{- if $waitsForGuard }}
    - --guard-service={{ include "nearpull.name" . }}-guard
    {{- end }}
  env:
    - name: NEARPULL_NODE_NAME
      valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
    {{- include "nearpull.apiEnv" . | nindent 4 }}
  {{- if $waitsForGuard }}
  {{- /* When it passes, the kubelet refreshes the pod's mounts. On a first install, that brings the peers' Secret. */}}
  startupProbe:
    exec: {command: [/nearpull, agent, --check, --heartbeat=/run/agent/heartbeat]}
    periodSeconds: 1
    timeoutSeconds: 5
    failureThreshold: 90
  {{- end }}
  livenessProbe:
    exec: {command: [/nearpull, agent, --check, --heartbeat=/run/agent/heartbeat]}
    periodSeconds: 30
    timeoutSeconds: 10
  resources: {{ (include "nearpull.unpack" . | fromYaml).resources | default .Values.agentResources | toJson }}
  {{- /* To give the proxy its directory and to enter it, and to keep the owner of a file that it edits. */}}
  {{- include "nearpull.root" (concat (list "CHOWN" "DAC_OVERRIDE") (include "nearpull.unpackCapabilities" . | fromYamlArray)) | nindent 2 }}
    {{- if and (include "nearpull.unpack" . | fromYaml).crio (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}
    {{- /* The runtime's default profile hides CRI-O's connections. */}}
    appArmorProfile: {type: Unconfined}
    {{- end }}
  volumeMounts:
    {{- include "nearpull.configMount" . | nindent 4 }}
    {{- include "nearpull.hostMounts" . | nindent 4 }}
    - {name: hosts, mountPath: /run/nearpull/hosts}
    - {name: agent, mountPath: /run/agent}
    - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
    {{- if .Values.warm.runtime }}
    - {name: runtime, mountPath: /run/runtime, readOnly: true}
    {{- end }}
    {{- with include "nearpull.unpackMounts" . }}
    {{- nindent 4 . }}
    {{- end }}
{{- end }}

{{- define "nearpull.agentVolumes" -}}
- name: agent
  emptyDir: {medium: Memory, sizeLimit: 1Mi}
- name: token
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
      - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{- if .Values.warm.runtime }}
{{- /* The directory, since a runtime that restarts makes its socket anew. */}}
- name: runtime
  hostPath: {path: {{ include "nearpull.runtimeSocket" . | dir | quote }}}
{{- end }}
{{- include "nearpull.unpackVolumes" . }}
{{- end }}
