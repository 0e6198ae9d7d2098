{{/*
"true" if an upgrade should surge. The scheduler would evict someone's pod to fit a critical surge pod on a full
node, so `auto` counts the pods first. `helm template`, and so Argo CD, sees no node, and does not surge.
*/}}
{{- define "nearpull.surge" -}}
{{- $surge := ne (toString .Values.upgrade.surge) "false" }}
{{- if and (eq (toString .Values.upgrade.surge) "auto") .Values.priority.preempt }}
  {{- $nodes := (lookup "v1" "Node" "" "").items }}
  {{- $surge = not (empty $nodes) }}
  {{- $pods := dict }}
  {{- range (and .Release.IsUpgrade (lookup "v1" "Pod" "" "").items) | default list }}
    {{- if and .spec.nodeName (not (has .status.phase (list "Succeeded" "Failed"))) }}
      {{- $_ := set $pods .spec.nodeName (add1 (get $pods .spec.nodeName)) }}
    {{- end }}
  {{- end }}
  {{- range $nodes }}
    {{- $slots := dig "status" "allocatable" "pods" "0" . | replace "k" "000" | int }}
    {{- if and $slots (ge (get $pods .metadata.name | int) $slots) }}
      {{- $surge = false }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $surge }}
{{- end }}
