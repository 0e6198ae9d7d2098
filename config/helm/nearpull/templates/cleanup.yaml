{{/*
After `helm uninstall`, a DaemonSet restores each node. Helm does not wait for a DaemonSet, so a Job does, for as long
as live nodes need and no longer than the timeout. The Job also sends the DaemonSet to nodes that have lost their pod,
and Helm prints its log, which names the nodes that were not cleaned.
*/}}
{{- define "nearpull.cleanupMetadata" -}}
name: {{ include "nearpull.name" . }}-cleanup
labels: {{- include "nearpull.labels" (list . "cleanup") | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}

{{- if .Values.cleanup.enabled }}
{{- $name := printf "%s-cleanup" (include "nearpull.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "nearpull.cleanupMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "nearpull.cleanupMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "nearpull.cleanupMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, patch], resourceNames: [{{ $name }}]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, delete], resourceNames: [{{ quote .Values.peers.secretName }}]}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  {{- include "nearpull.cleanupMetadata" $ | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "nearpull.cleanupMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "nearpull.selector" (list . "cleanup") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "nearpull.labels" (list . "cleanup") | nindent 8 }}
      annotations: {{- include "nearpull.cleanupConfigAnnotation" . | nindent 8 }}
    spec:
      {{- include "nearpull.podSpec" . | nindent 6 }}
      {{- include "nearpull.placement" . | nindent 6 }}
      {{- if eq .Values.runtime.kind "crio" }}
      hostPID: true
      {{- end }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: uninstall
          {{- include "nearpull.image" . | nindent 10 }}
          args: [uninstall, {{ include "nearpull.configFlag" . }}, --purge]
          resources: {{ (include "nearpull.unpack" . | fromYaml).resources | default .Values.agentResources | toJson }}
          {{- include "nearpull.root" (concat (list "CHOWN" "DAC_OVERRIDE") (include "nearpull.unpackCapabilities" . | fromYamlArray)) | nindent 10 }}
          volumeMounts:
            {{- include "nearpull.configMount" . | nindent 12 }}
            {{- include "nearpull.hostMounts" . | nindent 12 }}
            {{- with include "nearpull.unpackMounts" . }}
            {{- nindent 12 . }}
            {{- end }}
      containers:
        - name: done
          {{- include "nearpull.image" . | nindent 10 }}
          args: [pod, idle]
          resources: {{ toJson .Values.agentResources }}
          {{- include "nearpull.unprivileged" . | nindent 10 }}
      volumes:
        {{- include "nearpull.configVolume" . | nindent 8 }}
        {{- include "nearpull.hostVolumes" . | nindent 8 }}
        {{- with include "nearpull.unpackVolumes" . | trim }}
        {{- nindent 8 . }}
        {{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "nearpull.cleanupMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 2
  activeDeadlineSeconds: {{ add .Values.cleanup.timeoutSeconds 120 }}
  template:
    metadata:
      labels: {{- include "nearpull.labels" (list . "cleanup-wait") | nindent 8 }}
      annotations: {{- include "nearpull.cleanupConfigAnnotation" . | nindent 8 }}
    spec:
      {{- include "nearpull.podSpec" . | nindent 6 }}
      {{- /* It runs where the guard can. With every taint tolerated it could land on a dead node. */}}
      nodeSelector: {{ toJson .Values.guard.nodeSelector }}
      tolerations:
        {{- range include "nearpull.taintKeys" . | fromJsonArray }}
        - {key: {{ quote . }}, operator: Exists}
        {{- end }}
        {{- range .Values.guard.tolerations }}
        - {{ toJson . }}
        {{- end }}
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      containers:
        - name: wait
          {{- include "nearpull.image" . | nindent 10 }}
          args:
            - cleanup
            - {{ include "nearpull.configFlag" . }}
            - --daemonset={{ $name }}
            - --secret={{ .Values.peers.secretName }}
            - --timeout={{ .Values.cleanup.timeoutSeconds }}s
          env: {{- include "nearpull.apiEnv" . | nindent 12 }}
          resources: {{ toJson .Values.agentResources }}
          {{- include "nearpull.unprivileged" . | nindent 10 }}
          volumeMounts: {{- include "nearpull.configMount" . | nindent 12 }}
      volumes: {{- include "nearpull.configVolume" . | nindent 8 }}
{{- end }}
