{{- define "nearpull.taintKeys" -}}
{{ toJson (list .Values.taint.key "startup-taint.cluster-autoscaler.kubernetes.io/nearpull-warming") }}
{{- end }}

{{- if and .Values.taint.whileWarming (not (and .Values.guard.enabled .Values.cleanup.enabled)) }}
{{- fail "taint.whileWarming needs guard.enabled and cleanup.enabled, or a crash or an uninstall could leave its taint behind" }}
{{- end }}

{{- if .Values.guard.enabled }}
{{- $name := printf "%s-guard" (include "nearpull.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nearpull.labels" (list . "guard") | nindent 4 }}
{{- if include "nearpull.rollouts" . }}
---
# The guard tells the nodes here which rollouts are under way.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nearpull-rollouts
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nearpull.labels" (list . "guard") | nindent 4 }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nearpull.labels" (list . "guard") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "nearpull.selector" (list . "guard") | nindent 6 }}
  {{- /* The old guard stays until the new one runs: a release whose image cannot be pulled needs it most. */}}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: {{ .Values.upgrade.minReadySeconds }}
  template:
    metadata:
      labels: {{- include "nearpull.labels" (list . "guard") | nindent 8 }}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      {{- include "nearpull.podSpec" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      nodeSelector: {{ toJson .Values.guard.nodeSelector }}
      {{- /* Not every taint: it has to leave a node that dies. */}}
      tolerations:
        {{- range include "nearpull.taintKeys" . | fromJsonArray }}
        - {key: {{ quote . }}, operator: Exists}
        {{- end }}
        {{- range .Values.guard.tolerations }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: guard
          {{- include "nearpull.image" . | nindent 10 }}
          args:
            - guard
            - --taint-key={{ .Values.taint.key }}
            - --taint-timeout={{ .Values.taint.timeout }}
            - --agent-wait={{ .Values.guard.agentWait }}
            {{- with .Values.guard.agentLostAfter }}
            - --agent-lost-after={{ . }}
            {{- end }}
            {{- if .Values.peers.enabled }}
            - --peer-secret={{ .Values.peers.secretName }}
            {{- end }}
            {{- if include "nearpull.rollouts" . }}
            - --rollouts
            {{- end }}
            {{- with include "nearpull.viewArgs" . }}
            {{- nindent 12 . }}
            {{- end }}
          env:
            {{- include "nearpull.apiEnv" . | nindent 12 }}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources: {{ toJson .Values.guard.resources }}
          {{- include "nearpull.unprivileged" . | nindent 10 }}
{{- end }}
