{{/*
nearpull.toml travels in an annotation of each pod. With a shared ConfigMap, an upgrade's mistake would reach the
old pods too, and they are what keeps serving when the new ones fail.
*/}}

{{- define "nearpull.configAnnotation" -}}
{{- $config := mergeOverwrite (include "nearpull.settings" . | fromYaml) (include "nearpull.agentSettings" . | fromYaml) (deepCopy .Values.config) -}}
nearpull/config: |
  {{- toToml $config | replace "\n\n" "\n" | trim | nindent 2 }}
{{- end }}

{{/* A mistake in `config` may be the very reason for an uninstall, so the clean-up takes only what it needs. */}}
{{- define "nearpull.cleanupConfigAnnotation" -}}
{{- $values := set (omit .Values "config") "config" (pick .Values.config "runtime") -}}
{{ include "nearpull.configAnnotation" (dict "Values" $values "Release" .Release "Chart" .Chart) }}
{{- end }}

{{- define "nearpull.configVolume" -}}
- name: config
  downwardAPI:
    items:
      - {path: nearpull.toml, fieldRef: {fieldPath: "metadata.annotations['nearpull/config']"}}
{{- end }}

{{- define "nearpull.configMount" -}}
- {name: config, mountPath: /etc/nearpull/config, readOnly: true}
{{- end }}

{{- define "nearpull.configFlag" -}}
--config=/etc/nearpull/config/nearpull.toml
{{- end }}

{{- define "nearpull.settings" -}}
{{- $hasHostsDir := or (eq .Values.runtime.kind "containerd") (and (eq .Values.runtime.kind "external") .Values.runtime.readHostsDir) -}}
{{- $mounted := append (include "nearpull.readOnlyPaths" . | fromJsonArray) (include "nearpull.writablePath" .) -}}
{{- $mounted = append $mounted (include "nearpull.unpack" . | fromYaml).snapshotDir | compact -}}
listen: ["127.0.0.1:{{ .Values.port }}", "[::1]:{{ .Values.port }}"]
cache:
  dir: /var/lib/nearpull
  max_size: {{ quote .Values.cache.maxSize }}
  min_free: {{ quote .Values.cache.minFree }}
runtime:
  kind: {{ .Values.runtime.kind }}
  host_root: /host
  {{- with $mounted }}
  mounted: {{ toJson . }}
  {{- end }}
  {{- if $hasHostsDir }}
  hosts_dir: {{ clean .Values.runtime.hostsDir | quote }}
  export_dir: /run/nearpull/hosts
  {{- end }}
  {{- with .Values.runtime.registries }}
  registries: {{ toJson . }}
  {{- end }}
  {{- with .Values.runtime.direct }}
  direct: {{ toJson . }}
  {{- end }}
upstream:
  hosts_dirs: [{{ if $hasHostsDir }}/run/nearpull/hosts{{ end }}]
  {{- if or .Values.ca.configMap .Values.ca.hostBundle }}
  ca_files:
    {{- if .Values.ca.configMap }}
    - /etc/nearpull/ca/ca.crt
    {{- end }}
    {{- if .Values.ca.hostBundle }}
    - /etc/nearpull/host-ca.crt
    {{- end }}
  {{- end }}
{{- with (.Values.limits | default dict).bandwidth }}
limits:
  bandwidth: {{ quote . }}
{{- end }}
{{- if .Values.pods.enabled }}
pods:
  registries: {{ toJson .Values.pods.registries }}
  {{- with .Values.pods.allowedSources }}
  allowed_sources: {{ toJson . }}
  {{- end }}
{{- end }}
{{- with .Values.keep }}
{{- if .images }}
keep:
  images: {{ toJson .images }}
  private: {{ .private | default false }}
{{- end }}
{{- end }}
{{- include "nearpull.bucketSettings" . }}
{{- with .Values.credentials }}
{{- if or .pullSecrets .provider.config }}
credentials:
  {{- with .pullSecrets }}
  docker_configs:
    {{- range . }}
    - /etc/nearpull/secrets/{{ . }}/.dockerconfigjson
    {{- end }}
  {{- end }}
  {{- if .provider.config }}
  provider_config: /etc/nearpull/provider/config
  provider_bin_dir: /etc/nearpull/provider/bin
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
