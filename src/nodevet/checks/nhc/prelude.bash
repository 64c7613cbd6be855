# The shell that evaluates what needs one. It asks nodevet for all else, and evaluates the answers.
# A message is its number of fields and then the fields, each ended by a NUL.
exec {_nv_out}>&1 {_nv_in}<&0 </dev/null >&2
set -f
shopt -s extglob

_nv_send() { printf '%s\0' "$#" "$@" >&"$_nv_out"; }

_nv_variables() {
    local _nv_name _nv_index _nv_all=() _nv_names _nv_options=$-
    set +ux
    eval '_nv_names=(' "\"\${!"{{A..Z},{a..z}}"@}\"" ')'
    for _nv_name in "${_nv_names[@]}"; do
        [[ $_nv_name == BASH* ]] || _nv_all+=("$_nv_name" "${!_nv_name@a}" "${!_nv_name}")
    done
    for _nv_index in "${!NHC_MCHECK_DELIM[@]}"; do
        _nv_all+=("NHC_MCHECK_DELIM[$_nv_index]" "" "${NHC_MCHECK_DELIM[$_nv_index]}")
        _nv_all+=("NHC_MCHECK_COMMAND[$_nv_index]" "" "${NHC_MCHECK_COMMAND[$_nv_index]}")
    done
    _nv_send variables "${_nv_all[@]}"
    [[ $_nv_options != *u* ]] || set -u
    [[ $_nv_options != *x* ]] || set -x
}

_nv_ask() {
    local _nv_answer
    _nv_send "$@"
    IFS= read -r -d '' -u "$_nv_in" _nv_answer || exit
    eval "$_nv_answer"
}

# NHC's own scripts, if the site still has them, are read before this is called: ours win, and the rest stays usable.
_nv_define() {
    local _nv_name
    for _nv_name; do
        case $_nv_name in
            mcheck_* | nhc_common_*) eval "$_nv_name() { _nv_ask call $_nv_name \"\$@\"; }" ;;
            mcheck) mcheck() { [[ -z ${NHC_MCHECK_DELIM[*]-} ]] || _nv_variables; _nv_ask call mcheck "$@"; } ;;
            *) eval "$_nv_name() { _nv_variables; _nv_ask call $_nv_name \"\$@\"; }" ;;
        esac
    done
    die() { local IFS=' '; _nv_ask die "${NHC_CHECK_ALL:-0}" "${1-1}" "${*:2}"; }
    log() { [[ ${SILENT:-0} != 0 ]] || echo "$@"; }
    vlog() { [[ ${VERBOSE:-0} == 0 ]] || echo "$@"; }
    dbg() { [[ ${DEBUG:-0} == 0 ]] || echo "DEBUG:  $*"; }
    syslog() { local IFS=' '; _nv_send syslog "$*"; }
    syslog_flush() { :; }
    nhc_cmd_with_timeout() {
        local _nv_status=0
        timeout --foreground --kill-after=1 "$@" || _nv_status=$?
        return $((_nv_status == 124 ? 143 : _nv_status))
    }
}
_nv_define

# At the top level, so that `declare` makes globals. A stray `break` or `continue` only ends its line.
while IFS= read -r -d '' -u "$_nv_in" _nv_code; do
    for _nv_once in 1; do eval "$_nv_code"; done
    _nv_status=$?
    { _nv_variables; _nv_send done "$_nv_status"; } 2>/dev/null
done
