{{/*
"true" if prefetch is on. `helm upgrade --reuse-values` from a chart that had no `prefetch` brings none of its
defaults, so a value that is missing is left to the program's own default.
*/}}
{{- define "nearpull.prefetch" -}}
{{- if (.Values.prefetch | default dict).enabled }}true{{ end }}
{{- end }}

{{- define "nearpull.rollouts" -}}
{{- if and (include "nearpull.prefetch" .) .Values.guard.enabled }}{{ if .Values.prefetch.rollouts }}true{{ end }}{{ end }}
{{- end }}

{{- define "nearpull.prefetchSettings" -}}
{{- if include "nearpull.prefetch" . }}
prefetch:
  enabled: true
  {{- with .Values.prefetch.guessFor }}
  guess_for: {{ quote . }}
  {{- end }}
  {{- with .Values.prefetch.guessBudget }}
  guess_budget: {{ quote . }}
  {{- end }}
  {{- if include "nearpull.rollouts" . }}
  rollouts: true
  {{- end }}
  {{- with .Values.prefetch.startupTaints }}
  startup_taints: {{ toJson . }}
  {{- end }}
  {{- with .Values.prefetch.pullSecrets }}
  pull_secrets: {{ toJson . }}
  {{- end }}
  {{- with .Values.prefetch.minFree }}
  min_free: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
