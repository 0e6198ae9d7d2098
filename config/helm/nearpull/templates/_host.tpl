{{/*
The node's files for the containers that run as root: the cache, the runtime's configuration to read, and one directory
to write. Nothing else of the node's /etc is mounted.
*/}}

{{/* The one directory of the runtime that nearpull writes to. */}}
{{- define "nearpull.writablePath" -}}
{{- if eq .Values.runtime.kind "containerd" }}{{ clean .Values.runtime.hostsDir }}{{ end }}
{{- if eq .Values.runtime.kind "crio" }}/etc/containers/registries.conf.d{{ end }}
{{- end }}

{{/* Where CRI-O looks for the certificate of nearpull's address, and of no other. */}}
{{- define "nearpull.certificatePath" -}}
{{- if eq .Values.runtime.kind "crio" }}/etc/containers/certs.d/127.0.0.1:{{ .Values.port }}{{ end }}
{{- end }}

{{/* The directories and files that nearpull only reads, as a JSON list. */}}
{{- define "nearpull.readOnlyPaths" -}}
{{- $runtime := .Values.runtime }}
{{- $paths := list }}
{{- if eq $runtime.kind "containerd" }}
  {{- /* k3s, RKE2 and MicroK8s keep containerd's configuration beside its hosts directory. */}}
  {{- $above := clean $runtime.hostsDir | dir }}
  {{- if and (has (base $above) (list "containerd" "args")) (ne $above "/etc/containerd") }}
    {{- $paths = list $above }}
  {{- else }}
    {{- /* The second is the other half of config_path on EKS, and by default from containerd 2.2. */}}
    {{- $paths = list "/etc/containerd" "/etc/docker/certs.d" }}
  {{- end }}
{{- else if eq $runtime.kind "crio" }}
  {{- $paths = list "/etc/containers" "/etc/crio" "/proc" }}
{{- else if $runtime.readHostsDir }}
  {{- $paths = list (clean $runtime.hostsDir) }}
{{- end }}
{{- range $runtime.readOnlyPaths | default list }}{{ $paths = append $paths (clean .) }}{{ end }}
{{- without (uniq $paths) (include "nearpull.writablePath" .) | toJson }}
{{- end }}

{{- define "nearpull.hostVolumes" -}}
- name: cache
  hostPath: {path: {{ quote .Values.cache.hostPath }}, type: DirectoryOrCreate}
{{- range $index, $path := include "nearpull.readOnlyPaths" . | fromJsonArray }}
- name: host-{{ $index }}
  hostPath: {path: {{ quote $path }}, type: {{ ternary "File" "DirectoryOrCreate" (regexMatch "\\.(toml|crt|cert|pem|key)$" $path) }}}
{{- end }}
{{- with include "nearpull.writablePath" . }}
- name: host-mirrors
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
{{- with include "nearpull.certificatePath" . }}
- name: host-certificate
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}

{{- define "nearpull.hostMounts" -}}
- {name: cache, mountPath: /var/lib/nearpull}
{{- range $index, $path := include "nearpull.readOnlyPaths" . | fromJsonArray }}
- {name: host-{{ $index }}, mountPath: {{ printf "/host%s" $path | quote }}, readOnly: true}
{{- end }}
{{- with include "nearpull.writablePath" . }}
- {name: host-mirrors, mountPath: {{ printf "/host%s" . | quote }}}
{{- end }}
{{- with include "nearpull.certificatePath" . }}
- {name: host-certificate, mountPath: {{ printf "/host%s" . | quote }}}
{{- end }}
{{- end }}
