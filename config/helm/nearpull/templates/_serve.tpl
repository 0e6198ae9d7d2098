{{/* The proxy's container, and the volumes that only it has. */}}

{{- define "nearpull.serve" -}}
{{- $probe := list "/nearpull" "probe" (include "nearpull.configFlag" .) -}}
- name: serve
  {{- include "nearpull.image" . | nindent 2 }}
  args: [serve, {{ include "nearpull.configFlag" . }}, --wait-for={{ include "nearpull.preparedFile" . }}]
  {{- /* No ports are declared: under hostNetwork they would keep a surge pod off the node. */}}
  env:
    {{- /* For commands run by `kubectl exec`. */}}
    - {name: NEARPULL_CONFIG, value: /etc/nearpull/config/nearpull.toml}
    - name: NODE_IP
      valueFrom: {fieldRef: {fieldPath: status.hostIP}}
    {{- if .Values.peers.enabled }}
    - {name: NEARPULL_PEERS_LISTEN, value: "[$(NODE_IP)]:{{ .Values.peers.port }}"}
    {{- end }}
    {{- range $name, $value := dict "HTTP_PROXY" .Values.proxy.http "HTTPS_PROXY" .Values.proxy.https "NO_PROXY" .Values.proxy.noProxy }}
    {{- if $value }}
    - {name: {{ $name }}, value: {{ quote $value }}}
    {{- end }}
    {{- end }}
    {{- if .Values.pods.enabled }}
    - name: NEARPULL_PODS_LISTEN
      {{- /* Alone, the address may be of either family. */}}
      value: $(NODE_IP){{ if ne (int .Values.pods.port) 7441 }}:{{ .Values.pods.port }}{{ end }}
    {{- end }}
    {{- if or .Values.metrics.enabled .Values.metrics.podMonitor.enabled }}
    - {name: NEARPULL_METRICS_LISTEN, value: "[$(NODE_IP)]:{{ .Values.metrics.port }}"}
    {{- end }}
    {{- with (.Values.bucket).region }}
    - {name: NEARPULL_BUCKET_AWS_REGION, value: {{ quote . }}}
    {{- end }}
    {{- range .Values.env }}
    - {{ toJson . }}
    {{- end }}
  {{- with include "nearpull.serveEnvFrom" . | trim }}
  envFrom: {{- nindent 4 . }}
  {{- end }}
  {{- /* During an upgrade the old pod can answer on the port, so only `probe` can tell that this one works. */}}
  startupProbe:
    exec: {command: {{ toJson $probe }}}
    periodSeconds: 1
    timeoutSeconds: 5
    failureThreshold: 60
  livenessProbe:
    exec: {command: {{ toJson $probe }}}
    {{- /* CRI-O waits for good for a proxy that is frozen. This ends one within 25 s. */}}
    periodSeconds: 5
    timeoutSeconds: 5
    failureThreshold: 3
    terminationGracePeriodSeconds: 1
  readinessProbe:
    httpGet: {host: 127.0.0.1, port: {{ .Values.port }}, path: /readyz}
    periodSeconds: 2
    timeoutSeconds: 2
  resources: {{ toJson .Values.resources }}
  {{- include "nearpull.unprivileged" . | nindent 2 }}
  volumeMounts:
    {{- include "nearpull.configMount" . | nindent 4 }}
    - {name: cache, mountPath: /var/lib/nearpull}
    - {name: hosts, mountPath: /run/nearpull/hosts, readOnly: true}
    {{- range $index, $mount := (include "nearpull.serveMounts" . | fromYaml).mounts }}
    - {name: serve-{{ $index }}, mountPath: {{ quote $mount.at }}, readOnly: true}
    {{- end }}
    {{- range $index, $path := .Values.credentials.provider.rootFiles }}
    - {name: copies, subPath: "{{ $index }}", mountPath: {{ quote $path }}, readOnly: true}
    {{- end }}
{{- end }}

{{- define "nearpull.serveVolumes" -}}
- name: hosts
  emptyDir: {medium: Memory, sizeLimit: 16Mi}
{{- range $index, $mount := (include "nearpull.serveMounts" . | fromYaml).mounts }}
- name: serve-{{ $index }}
  {{- toYaml $mount.volume | nindent 2 }}
{{- end }}
{{- end }}

{{/* What the proxy reads, and where. Secrets are optional, so that a missing one stops no pull. */}}
{{- define "nearpull.serveMounts" -}}
mounts:
  {{- range concat .Values.credentials.pullSecrets .Values.credentials.secrets | uniq }}
  - {at: /etc/nearpull/secrets/{{ . }}, volume: {secret: {secretName: {{ quote . }}, optional: true}}}
  {{- end }}
  {{- if .Values.peers.enabled }}
  - {at: /etc/nearpull/peer, volume: {secret: {secretName: {{ quote .Values.peers.secretName }}, optional: true}}}
  {{- end }}
  {{- with .Values.ca.configMap }}
  - {at: /etc/nearpull/ca, volume: {configMap: {name: {{ quote . }}}}}
  {{- end }}
  {{- with .Values.ca.hostBundle }}
  - {at: /etc/nearpull/host-ca.crt, volume: {hostPath: {path: {{ quote . }}, type: File}}}
  {{- end }}
  {{- with .Values.credentials.provider }}
  {{- if or .config .binDir }}
  {{- $both := "credentials.provider needs both config and binDir" }}
  - {at: /etc/nearpull/provider/config, volume: {hostPath: {path: {{ required $both .config | quote }}, type: File}}}
  - {at: /etc/nearpull/provider/bin, volume: {hostPath: {path: {{ required $both .binDir | quote }}, type: Directory}}}
  {{- range .hostPaths }}
  - {at: {{ quote . }}, volume: {hostPath: {path: {{ quote . }}}}}
  {{- end }}
  {{- end }}
  {{- end }}
{{- end }}
