{{/* Gives rules to a service account. Takes (list $ COMPONENT NAMESPACE RULES); with no namespace, cluster-wide. */}}
{{- define "nearpull.grant" -}}
{{- $ := index . 0 }}
{{- $component := index . 1 }}
{{- $namespace := index . 2 }}
{{- $account := printf "%s%s" (include "nearpull.name" $) (ternary "" (print "-" $component) (eq $component "node")) }}
{{- $role := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := dict "name" $account "labels" (include "nearpull.labels" (list $ $component) | fromYaml) }}
{{- if $namespace }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- index . 3 | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: {{ $account }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}

{{/* Both take (list $ NAMESPACE). Events about Nodes go in the namespace "default". */}}
{{- define "nearpull.rules.node" -}}
{{- $ := first . }}
{{- $namespace := last . }}
{{- if not $namespace }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- if include "nearpull.prefetch" $ }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- with $.Values.prefetch.pullSecrets }}
- {apiGroups: [""], resources: [secrets], verbs: [get], resourceNames: {{ toJson . }}}
{{- end }}
{{- else if $.Values.taint.whileWarming }}
- {apiGroups: [""], resources: [pods], verbs: [list]}
{{- end }}
{{- end }}
{{- if has $namespace (append $.Values.warm.namespaces $.Release.Namespace) }}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
{{- end }}
{{- if and $.Values.peers.enabled (eq $namespace $.Release.Namespace) }}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
{{- end }}
{{- if eq $namespace "default" }}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
{{- end }}

{{- define "nearpull.rules.guard" -}}
{{- $ := first . }}
{{- $namespace := last . }}
{{- if not $namespace }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- if include "nearpull.rollouts" $ }}
- {apiGroups: [apps], resources: [daemonsets, statefulsets, deployments], verbs: [list, watch]}
{{- end }}
{{- end }}
{{- if eq $namespace $.Release.Namespace }}
{{- if include "nearpull.rollouts" $ }}
- {apiGroups: [""], resources: [configmaps], verbs: [patch], resourceNames: [nearpull-rollouts]}
{{- end }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch], resourceNames: [nearpull-bypass]}
{{- with (include "nearpull.view" $ | fromYaml).totals }}
- {apiGroups: [""], resources: [configmaps], verbs: [get, patch], resourceNames: [{{ . }}]}
{{- end }}
{{- end }}
{{- if and $.Values.peers.enabled (eq $namespace $.Release.Namespace) }}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], verbs: [get, update], resourceNames: [{{ quote $.Values.peers.secretName }}]}
{{- end }}
{{- if eq $namespace "default" }}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
{{- end }}

{{- range $component := ternary (list "node" "guard") (list "node") .Values.guard.enabled }}
{{- range $namespace := concat (list "" "default" $.Release.Namespace) $.Values.warm.namespaces | uniq }}
{{- with include (print "nearpull.rules." $component) (list $ $namespace) }}
{{- include "nearpull.grant" (list $ $component $namespace .) }}
{{- end }}
{{- end }}
{{- end }}
