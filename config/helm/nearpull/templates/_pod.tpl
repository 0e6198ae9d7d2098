{{/* What the chart's pods and objects have in common. */}}

{{- define "nearpull.name" -}}
{{ ternary .Release.Name (printf "%s-nearpull" .Release.Name) (contains "nearpull" .Release.Name) | trunc 48 | trimSuffix "-" }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "nearpull.selector" -}}
app.kubernetes.io/name: nearpull
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "nearpull.labels" -}}
{{ include "nearpull.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end }}

{{/* The image of every container. If one fails, the end of its log becomes its termination message. */}}
{{- define "nearpull.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* Pod settings that need neither the pod network nor cluster DNS. */}}
{{- define "nearpull.podSpec" -}}
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
securityContext:
  seccompProfile: {type: RuntimeDefault}
  {{- with .Values.seLinuxOptions }}
  seLinuxOptions: {{ toJson . }}
  {{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The agent makes this file once the proxy's user has the cache and a copy of the hosts directory. */}}
{{- define "nearpull.preparedFile" -}}
/run/nearpull/hosts/.prepared
{{- end }}

{{/* Which nodes have nearpull. */}}
{{- define "nearpull.placement" -}}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "nearpull.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a list of capabilities. */}}
{{- define "nearpull.root" -}}
securityContext:
  runAsUser: 0
  runAsGroup: 0
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL], add: {{ toJson . }}}
{{- end }}

{{/* Variables for a container that talks to the API server. */}}
{{- define "nearpull.apiEnv" -}}
- name: NEARPULL_NAMESPACE
  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
{{- if .Values.apiServer.host }}
- {name: KUBERNETES_SERVICE_HOST, value: {{ quote .Values.apiServer.host }}}
- {name: KUBERNETES_SERVICE_PORT, value: {{ quote .Values.apiServer.port }}}
{{- end }}
{{- end }}
