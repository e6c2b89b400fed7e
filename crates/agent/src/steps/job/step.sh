#!/usr/bin/env bash
# Runs one step of a job, and leaves its variables and directory in a file for rankrun.
# Arguments: that file, an action below, and the action's own. Without bash, sh runs this.
# shellcheck disable=SC1090,SC2317
rankrun_state=$1 rankrun_action=$2
shift 2

rankrun_save() {
    PWD=$PWD command -p cat /proc/self/environ >"$rankrun_state"
}

# Only a login shell has `module`, so it is looked for on first use.
command -v module >/dev/null || module() {
    unset -f module
    for rankrun_init in "${MODULESHOME:-/nonexistent}/init/sh" /etc/profile.d/modules.sh \
        /etc/profile.d/z00_lmod.sh /etc/profile.d/lmod.sh /usr/share/modules/init/sh /etc/profile; do
        [ -r "$rankrun_init" ] || continue
        . "$rankrun_init" || :
        command -v module >/dev/null && break
    done
    module "$@"
}

rankrun_conda() {
    for rankrun_tool in "${CONDA_EXE:-}" conda "${MAMBA_EXE:-}" mamba micromamba; do
        command -v "$rankrun_tool" >/dev/null || continue
        case $rankrun_tool in
        *mamba) rankrun_code=$("$rankrun_tool" shell activate --shell posix "$1") || return ;;
        *) rankrun_code=$("$rankrun_tool" shell.posix activate "$1") || return ;;
        esac
        eval "$rankrun_code"
        return 0
    done
    if [ ! -d "$1/conda-meta" ]; then
        echo "neither conda nor mamba is on PATH; load it first, or name the environment's folder" >&2
        return 127
    fi
    export CONDA_PREFIX="$1" PATH="$1/bin:$PATH"
    for rankrun_init in "$1"/etc/conda/activate.d/*.sh; do
        [ ! -r "$rankrun_init" ] || . "$rankrun_init"
    done
    return 0
}

trap '{ rankrun_save; } 2>/dev/null' EXIT
case $rankrun_action in
command) "$@" ;;
conda) rankrun_conda "$1" ;;
modules) module load "$@" ;;
show)
    for rankrun_tool; do
        echo "$rankrun_tool is $(command -v "$rankrun_tool" || echo "not on PATH")"
    done
    ;;
source | hook | outcome)
    rankrun_file=$1
    shift
    # A site's script is written for a login shell, where a failed command ends nothing.
    if [ "$rankrun_action" != source ]; then
        set -e
        if [ -n "${BASH_VERSION:-}" ]; then
            set -o pipefail
            trap '{ [ "${BASH_SOURCE:-}" != "$rankrun_file" ] || export rankrun_line=$LINENO; } 2>/dev/null' ERR
        fi
    fi
    . "$rankrun_file"
    ;;
esac
# The script may have replaced the trap, or turned tracing on.
{
    rankrun_status=$?
    set +x
} 2>/dev/null
[ "$rankrun_action" != outcome ] || exit "${EXIT_CODE:-0}"
rankrun_save
exit "$rankrun_status"
