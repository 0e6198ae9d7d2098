{{/* The values as YAML, which is empty if the cluster view is off or has no values. */}}
{{- define "nearpull.view" -}}
{{- with .Values.clusterView }}
{{- if and .enabled $.Values.guard.enabled }}
name: {{ include "nearpull.name" $ }}-view
port: {{ required "clusterView.port is not set; use --reset-then-reuse-values to get this chart's defaults" .port | int }}
totals: {{ if .keepTotals }}{{ include "nearpull.name" $ }}-totals{{ else }}""{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "nearpull.viewArgs" -}}
{{- with include "nearpull.view" . | fromYaml -}}
- --view-listen=[$(POD_IP)]:{{ .port }}
- --view-account={{ .name }}
- --peer-port={{ $.Values.peers.port }}
{{- with .totals }}
- --view-totals={{ . }}
{{- end }}
{{- end }}
{{- end }}

{{- $view := include "nearpull.view" . | fromYaml }}
{{- $labels := include "nearpull.labels" (list . "view") }}
{{- with $view }}
# The --cluster commands reach the guard here, through the API server's proxy.
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "nearpull.selector" (list $ "guard") | nindent 4 }}
  ports:
    - {name: view, port: {{ .port }}}
---
# It has no rights and no pod. Its tokens only show the guard that their holder has the viewer's role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
automountServiceAccountToken: false
{{- with .totals }}
---
# The guard keeps the totals of nodes that have left here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
{{- end }}
{{- end }}

{{- $viewer := printf "%s-viewer" (include "nearpull.name" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $viewer }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods, services], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
  {{- with $view }}
  {{- /* This name holds the port too. pods/proxy cannot be narrowed so, and would reach every port of every node. */}}
  - {apiGroups: [""], resources: [services/proxy], verbs: [get], resourceNames: ["https:{{ .name }}:view"]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create], resourceNames: [{{ .name }}]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $viewer }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
{{- with (.Values.clusterView | default dict).viewers }}
{{- $subjects := . }}
{{- range $kind := list "Role" "ClusterRole" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $viewer }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $viewer }}}
subjects: {{ toJson $subjects }}
{{- end }}
{{- end }}
