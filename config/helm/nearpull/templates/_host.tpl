{{/*
The node's files for the containers that run as root: the cache, the runtime's configuration to read, and the directories
of its mirrors to write. Nothing else of the node's /etc is mounted.
*/}}

{{/* The directory of the runtime's mirrors. */}}
{{- define "nearpull.writablePath" -}}
{{- if eq .Values.runtime.kind "containerd" }}{{ clean .Values.runtime.hostsDir }}{{ end }}
{{- if eq .Values.runtime.kind "crio" }}/etc/containers/registries.conf.d{{ end }}
{{- end }}

{{/*
The few others, as a JSON list. For CRI-O: the certificate of nearpull's address and of no other, and where signatures are looked up.
For containerd from 2.2: the start of its default config_path, which it takes as one directory's name, colon and all.
*/}}
{{- define "nearpull.otherWritablePaths" -}}
{{- if eq .Values.runtime.kind "crio" }}["/etc/containers/certs.d/127.0.0.1:{{ .Values.port }}", "/etc/containers/registries.d"]
{{- else if eq (include "nearpull.writablePath" .) "/etc/containerd/certs.d" }}["/etc/containerd/certs.d:"]
{{- else }}[]{{ end }}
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
{{- range $index, $path := include "nearpull.otherWritablePaths" . | fromJsonArray }}
- name: host-writable-{{ $index }}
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
{{- range $index, $path := include "nearpull.otherWritablePaths" . | fromJsonArray }}
- {name: host-writable-{{ $index }}, mountPath: {{ printf "/host%s" . | quote }}}
{{- end }}
{{- end }}
