{{- define "nodevet.name" -}}
{{ contains "nodevet" .Release.Name | ternary .Release.Name (printf "%s-nodevet" .Release.Name) }}
{{- end }}

{{- define "nodevet.image" -}}
{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* A value as TOML. Helm's toToml would write 8 as 8.0. */}}
{{- define "nodevet.tomlValue" -}}
{{- if kindIs "map" . }}
  {{- $pairs := list }}
  {{- range $key, $value := . }}
    {{- if not (kindIs "invalid" $value) }}
      {{- $pairs = append $pairs (printf "%s = %s" (toJson $key) (include "nodevet.tomlValue" $value)) }}
    {{- end }}
  {{- end }}
  {{- printf "{%s}" (join ", " $pairs) }}
{{- else if kindIs "slice" . }}
  {{- $items := list }}
  {{- range . }}
    {{- $items = append $items (include "nodevet.tomlValue" .) }}
  {{- end }}
  {{- printf "[%s]" (join ", " $items) }}
{{- else }}
  {{- toRawJson . }}
{{- end }}
{{- end }}

{{/* A map of tables as a TOML file. A null is left out. */}}
{{- define "nodevet.toml" -}}
{{- range $name, $table := . }}
{{- if kindIs "map" $table }}
[{{ $name }}]
{{- range $key, $value := $table }}
{{- if not (kindIs "invalid" $value) }}
{{ toJson $key }} = {{ include "nodevet.tomlValue" $value }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
