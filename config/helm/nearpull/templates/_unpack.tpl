{{/* What the agent needs for unpacking. The proxy gets none of it. */}}

{{/* The values as YAML, which is empty if unpacking is off or has no values. */}}
{{- define "nearpull.unpack" -}}
{{- with .Values.unpack }}
{{- $isCrio := eq $.Values.runtime.kind "crio" }}
{{- if and .enabled (or .crio (not $isCrio)) }}
{{- $directory := required "unpack.snapshotDir is not set; use --reset-then-reuse-values to get this chart's defaults" .snapshotDir | clean }}
socket: {{ .socket | default (include "nearpull.runtimeSocket" $) | quote }}
{{- if $isCrio }}
crio: true
snapshotDir: {{ ternary "/var/lib/containers/storage" $directory (hasSuffix ".snapshotter.v1.overlayfs" $directory) | quote }}
{{- else }}
snapshotDir: {{ quote $directory }}
contentDir: {{ printf "%s/io.containerd.content.v1.content" (dir $directory) | quote }}
{{- end }}
threads: {{ int .threads }}
minFree: {{ toJson .minFree }}
resources: {{ toJson .resources }}
{{- end }}
{{- end }}
{{- end }}

{{- define "nearpull.unpackSettings" -}}
{{- with include "nearpull.unpack" . | fromYaml }}
unpack:
  socket: {{ printf "/run/unpack/%s" (base .socket) | quote }}
  {{- with .minFree }}
  min_free: {{ quote . }}
  {{- end }}
  {{- with .threads }}
  threads: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A layer's files can have any owner, mode and attribute. SYS_CHROOT confines the extractor, and
DAC_READ_SEARCH links a cached blob into containerd's directory, which is another mount. SYS_PTRACE shows which
connections are CRI-O's. */}}
{{- define "nearpull.unpackCapabilities" -}}
{{- with include "nearpull.unpack" . | fromYaml }}[FOWNER, FSETID, MKNOD, SETFCAP, SYS_CHROOT, SYS_ADMIN, {{ if .crio }}SYS_PTRACE{{ else }}DAC_READ_SEARCH{{ end }}]{{ else }}[]{{ end }}
{{- end }}

{{- define "nearpull.unpackMounts" -}}
{{- with include "nearpull.unpack" . | fromYaml -}}
- {name: unpack-socket, mountPath: /run/unpack, readOnly: true}
- {name: snapshots, mountPath: {{ printf "/host%s" .snapshotDir | quote }}{{ if .crio }}, mountPropagation: HostToContainer{{ end }}}
{{- with .contentDir }}
- {name: content, mountPath: {{ printf "/host%s" . | quote }}}
{{- end }}
{{- end }}
{{- end }}

{{/* A node that lacks these directories must still get its pod. `doctor` then names the right ones. */}}
{{- define "nearpull.unpackVolumes" -}}
{{- with include "nearpull.unpack" . | fromYaml }}
- name: unpack-socket
  hostPath: {path: {{ dir .socket | quote }}, type: DirectoryOrCreate}
- name: snapshots
  hostPath: {path: {{ quote .snapshotDir }}, type: DirectoryOrCreate}
{{- with .contentDir }}
- name: content
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}
{{- end }}
