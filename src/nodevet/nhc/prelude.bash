# The shell that evaluates what needs one. It asks nodevet for all else, and evaluates the answers.
# A message is its number of fields and then the fields, each ended by a NUL. The descriptors are ones that no site picks.
exec 241>&1 242<&0 243<> <(:) </dev/null >&2
set -f
shopt -s extglob
NHC_PID=$$ NHC_FD_OUT=1 NHC_FD_ERR=2 FAIL_CNT=0

# Subshells share the pipes, so they take turns: whoever has read the byte from 243 may speak.
_nv_lock() { local _nv_byte; LC_ALL=C read -r -n 1 -u 243 _nv_byte; }
_nv_unlock() { printf x >&243; }
_nv_unlock

_nv_send() { printf '%s\0' "$#" "$@" >&241; }

_nv_variables() {
    local _nv_name _nv_index _nv_all=() _nv_names _nv_options=$-
    set +ux
    eval '_nv_names=(' "\"\${!"{{A..Z},{a..z}}"@}\"" ')'
    for _nv_name in "${_nv_names[@]}"; do
        [[ $_nv_name == BASH* ]] || _nv_all+=("$_nv_name" "${!_nv_name@a}" "${!_nv_name:0:65536}")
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
    _nv_lock
    [[ ${2-} == nhc_common_* ]] || _nv_variables
    _nv_send "$@"
    LC_ALL=C IFS= read -r -d '' -u 242 _nv_answer || exit
    _nv_unlock
    eval "$_nv_answer"
}

# Called again after each of NHC's own scripts that the site still has: ours win, and the rest stays usable.
_nv_define() {
    local _nv_name
    for _nv_name; do
        case $_nv_name in
            mcheck) mcheck() { _nv_mcheck "$@"; } ;;
            mcheck_glob) mcheck_glob() { [[ ${1-} == ${2-} ]]; } ;;
            mcheck_regexp) mcheck_regexp() { [[ ${1-} =~ ${2-} ]]; } ;;
            check_cmd_status) check_cmd_status() { _nv_cmd_status "$@"; } ;;
            *) eval "$_nv_name() { _nv_ask call $_nv_name \"\$@\"; }" ;;
        esac
    done
    nhc_cmd_with_timeout() {
        local _nv_status=0 _nv_began=$SECONDS _nv_limit=${1%%[!0-9]*}
        timeout --foreground --kill-after=1 "$@" || _nv_status=$?
        if ((_nv_status == 124 || (_nv_status == 137 && SECONDS - _nv_began > 10#0$_nv_limit))); then
            _nv_lock; _nv_send timed-out; _nv_unlock
        fi
        return $((_nv_status == 124 ? 143 : _nv_status))
    }
}

# Here, since sites read BASH_REMATCH after it, and call it in loops.
_nv_mcheck() {
    case ${2-} in
        '!'*) ! _nv_mcheck "$1" "${2:1}" ;;
        /*/) [[ $1 =~ ${2:1:-1} ]] ;;
        '{'*'}') _nv_ask call mcheck "$@" ;;
        *) if [[ ${NHC_MCHECK_DELIM[*]-} ]]; then _nv_ask call mcheck "$@"; else [[ ${1-} == ${2-} ]]; fi ;;
    esac
}

# Only this shell can run its own functions and builtins.
_nv_cmd_status() {
    local OPTIND=1 _nv_flag _nv_wanted=0 _nv_status=0
    while getopts :t:r: _nv_flag; do [[ $_nv_flag != r ]] || _nv_wanted=$OPTARG; done
    if [[ $(type -t -- "${!OPTIND-}") != @(function|builtin) ]]; then
        _nv_ask call check_cmd_status "$@"
        return
    fi
    shift $((OPTIND - 1))
    ("$@") >/dev/null 2>&1 || _nv_status=$?
    ((_nv_status != _nv_wanted)) || return 0
    _nv_lock; _nv_send returned "$_nv_status"; _nv_unlock
    die 1 "check_cmd_status:  $_nv_status (expected $_nv_wanted) returned by \"$*\"."
    return 1
}

die() { local IFS=' '; FAIL_CNT=$((FAIL_CNT + 1)); _nv_ask die "${NHC_CHECK_ALL:-0}" "${1-1}" "${*:2}"; }
log() { [[ ${SILENT:-0} != 0 ]] || echo "$@"; }
vlog() { [[ ${VERBOSE:-0} == 0 ]] || echo "$@"; }
dbg() { [[ ${DEBUG:-0} == 0 ]] || echo "DEBUG:  $*"; }
oecho() { log "$@"; }
eecho() { log "$@"; }
vecho() { vlog "$@"; }
syslog() { local IFS=' '; _nv_lock; _nv_send syslog "$*"; _nv_unlock; }
syslog_flush() { :; }

# At the top level, so that `declare` makes globals. A stray `break` or `continue` only ends its line.
while LC_ALL=C IFS= read -r -d '' -u 242 _nv_code; do
    for _nv_once in 1; do eval "$_nv_code"; done
    _nv_status=$?
    { _nv_lock; _nv_variables; _nv_send done "$_nv_status"; _nv_unlock; } 2>/dev/null
done
