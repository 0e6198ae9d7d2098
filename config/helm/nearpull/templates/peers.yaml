{{- if .Values.peers.enabled }}
# Only for its EndpointSlices, from which each agent learns the other nodes.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "nearpull.name" . }}-peers
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nearpull.labels" (list . "node") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "nearpull.selector" (list . "node") | nindent 4 }}
{{- if .Values.guard.enabled }}
---
# Only for its EndpointSlice, from which each agent learns that the guard has started and made the peers' Secret.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "nearpull.name" . }}-guard
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nearpull.labels" (list . "guard") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "nearpull.selector" (list . "guard") | nindent 4 }}
{{- end }}
{{- end }}
