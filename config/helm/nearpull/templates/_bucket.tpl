{{/* The bucket. `helm upgrade --reuse-values` from a release without one has no such values. */}}

{{- define "nearpull.bucketSettings" -}}
{{- with .Values.bucket }}
{{- if .url }}
bucket:
  url: {{ quote .url }}
  {{- with .endpoint }}
  endpoint: {{ quote . }}
  {{- end }}
  private: {{ .private | default false }}
{{- end }}
{{- end }}
{{- end }}

{{/* The Secrets whose keys become the proxy's variables. Without the bucket's, pulls go on. Its prefix
keeps credential plug-ins from using its keys. */}}
{{- define "nearpull.serveEnvFrom" -}}
{{- with .Values.proxy.secret }}
- secretRef: {name: {{ quote . }}}
{{- end }}
{{- with (.Values.bucket).secret }}
- {prefix: NEARPULL_BUCKET_, secretRef: {name: {{ quote . }}, optional: true}}
{{- end }}
{{- end }}
