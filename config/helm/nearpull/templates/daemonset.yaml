{{- $surge := eq (include "nearpull.surge" .) "true" -}}
{{- $rootFiles := .Values.credentials.provider.rootFiles -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "nearpull.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nearpull.labels" (list . "node") | nindent 4 }}
  {{- with (.Values.bucket).serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "nearpull.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nearpull.labels" (list . "node") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "nearpull.selector" (list . "node") | nindent 6 }}
  minReadySeconds: {{ .Values.upgrade.minReadySeconds }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ ternary .Values.upgrade.nodesAtOnce 0 $surge }}
      maxUnavailable: {{ ternary 0 .Values.upgrade.nodesAtOnce $surge }}
  template:
    metadata:
      labels:
        {{- include "nearpull.labels" (list . "node") | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        kubectl.kubernetes.io/default-container: serve
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- include "nearpull.configAnnotation" . | nindent 8 }}
    spec:
      {{- include "nearpull.podSpec" . | nindent 6 }}
      {{- include "nearpull.placement" . | nindent 6 }}
      {{- if eq .Values.runtime.kind "crio" }}
      # To send CRI-O the signal that reloads its mirrors.
      hostPID: true
      {{- end }}
      priorityClassName: {{ ternary .Values.priority.className (include "nearpull.name" .) .Values.priority.preempt | quote }}
      serviceAccountName: {{ include "nearpull.name" . }}
      automountServiceAccountToken: false
      {{- if $rootFiles }}
      {{- /* It costs a new node a second, but the copies must exist before the proxy's container mounts them. */}}
      initContainers:
        - name: prepare
          {{- include "nearpull.image" . | nindent 10 }}
          args:
            - pod
            - prepare
            - {{ include "nearpull.configFlag" . }}
            - --user=65532
            {{- range $index, $_ := $rootFiles }}
            - --copy
            - /run/root-files/{{ $index }}
            - /run/copies/{{ $index }}
            {{- end }}
          resources: {{ toJson .Values.agentResources }}
          {{- include "nearpull.root" (list "CHOWN" "DAC_OVERRIDE" "FOWNER") | nindent 10 }}
          volumeMounts:
            {{- include "nearpull.configMount" . | nindent 12 }}
            {{- include "nearpull.hostMounts" . | nindent 12 }}
            - {name: hosts, mountPath: /run/nearpull/hosts}
            {{- range $index, $_ := $rootFiles }}
            - {name: root-file-{{ $index }}, mountPath: /run/root-files/{{ $index }}, readOnly: true}
            {{- end }}
            - {name: copies, mountPath: /run/copies}
      {{- end }}
      {{- /* The kubelet starts them in this order, so the agent has done its part by the time the proxy runs. */}}
      containers:
        {{- include "nearpull.agent" . | nindent 8 }}
        {{- include "nearpull.serve" . | nindent 8 }}
      volumes:
        {{- include "nearpull.configVolume" . | nindent 8 }}
        {{- include "nearpull.hostVolumes" . | nindent 8 }}
        {{- include "nearpull.serveVolumes" . | nindent 8 }}
        {{- include "nearpull.agentVolumes" . | nindent 8 }}
        {{- range $index, $path := $rootFiles }}
        - name: root-file-{{ $index }}
          hostPath: {path: {{ quote $path }}, type: File}
        {{- end }}
        {{- if $rootFiles }}
        - name: copies
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- end }}
