{{/* What the agent needs for unpacking. The proxy gets none of it. */}}

{{/* The values as YAML, which is empty if unpacking is off or has no values. */}}
{{- define "nearpull.unpack" -}}
{{- with .Values.unpack }}
{{- if and .enabled (ne $.Values.runtime.kind "crio") }}
socket: {{ .socket | default (include "nearpull.runtimeSocket" $) | quote }}
snapshotDir: {{ required "unpack.snapshotDir is not set; use --reset-then-reuse-values to get this chart's defaults" .snapshotDir | clean | quote }}
contentDir: {{ printf "%s/io.containerd.content.v1.content" (clean .snapshotDir | dir) | quote }}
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
DAC_READ_SEARCH links a cached blob into containerd's directory, which is another mount. */}}
{{- define "nearpull.unpackCapabilities" -}}
{{- if include "nearpull.unpack" . }}[FOWNER, FSETID, MKNOD, SETFCAP, SYS_CHROOT, SYS_ADMIN, DAC_READ_SEARCH]{{ else }}[]{{ end }}
{{- end }}

{{- define "nearpull.unpackMounts" -}}
{{- with include "nearpull.unpack" . | fromYaml -}}
- {name: unpack-socket, mountPath: /run/unpack, readOnly: true}
- {name: snapshots, mountPath: {{ printf "/host%s" .snapshotDir | quote }}}
- {name: content, mountPath: {{ printf "/host%s" .contentDir | quote }}}
{{- end }}
{{- end }}

{{/* A node that lacks these directories must still get its pod. `doctor` then names the right ones. */}}
{{- define "nearpull.unpackVolumes" -}}
{{- with include "nearpull.unpack" . | fromYaml }}
- name: unpack-socket
  hostPath: {path: {{ dir .socket | quote }}, type: DirectoryOrCreate}
- name: snapshots
  hostPath: {path: {{ quote .snapshotDir }}, type: DirectoryOrCreate}
- name: content
  hostPath: {path: {{ quote .contentDir }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}
