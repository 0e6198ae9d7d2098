{{/* What the agent needs for unpacking. The proxy gets none of it. */}}

{{/*
The values as YAML, which is empty if unpacking is off. `helm upgrade --reuse-values` from a chart that had no
`unpack` brings none of its defaults, so they are repeated here.
*/}}
{{- define "nearpull.unpack" -}}
{{- $given := .Values.unpack | default dict }}
{{- if and $given.enabled (ne .Values.runtime.kind "crio") }}
socket: {{ $given.socket | default (include "nearpull.runtimeSocket" .) | quote }}
snapshotDir: {{ $given.snapshotDir | default "/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs" | clean | quote }}
threads: {{ $given.threads | default 0 | int }}
minFree: {{ $given.minFree | default "5%" | quote }}
resources: {{ $given.resources | default (dict "requests" (dict "cpu" "250m" "memory" "64Mi")) | toJson }}
{{- end }}
{{- end }}

{{- define "nearpull.unpackSettings" -}}
{{- with include "nearpull.unpack" . | fromYaml }}
unpack:
  socket: {{ printf "/run/unpack/%s" (base .socket) | quote }}
  min_free: {{ quote .minFree }}
  {{- with .threads }}
  threads: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A layer's files can have any owner, mode and attribute. SYS_CHROOT confines the extractor. */}}
{{- define "nearpull.unpackCapabilities" -}}
{{- if include "nearpull.unpack" . }}[FOWNER, FSETID, MKNOD, SETFCAP, SYS_CHROOT, SYS_ADMIN]{{ else }}[]{{ end }}
{{- end }}

{{- define "nearpull.unpackMounts" -}}
{{- with include "nearpull.unpack" . | fromYaml -}}
- {name: unpack-socket, mountPath: /run/unpack, readOnly: true}
- {name: snapshots, mountPath: {{ printf "/host%s" .snapshotDir | quote }}}
{{- end }}
{{- end }}

{{/* A node that lacks these directories must still get its pod. `doctor` then names the right ones. */}}
{{- define "nearpull.unpackVolumes" -}}
{{- with include "nearpull.unpack" . | fromYaml }}
- name: unpack-socket
  hostPath: {path: {{ dir .socket | quote }}, type: DirectoryOrCreate}
- name: snapshots
  hostPath: {path: {{ quote .snapshotDir }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}
