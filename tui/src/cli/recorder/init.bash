# Records commands in belay's sandboxes. From bash 4.4 on, it leaves the DEBUG trap to others.
__belay_begin() {
    local entry guess=
    entry=$(HISTTIMEFORMAT= builtin history 1)
    # A line that adds nothing to the history repeats the last one, unless lines can be kept out of it.
    if [[ $entry == "$__belay_entry" || $__belay_previous == "$__belay_number" ]] &&
        [[ ${HISTCONTROL-} == *ignore[sb]* || -n ${HISTIGNORE-} || ! -o history || -z $entry ]]; then
        guess=--guess
    fi
    entry=${entry#"${entry%%[0-9]*}"}
    entry=${entry#"${entry%%[!0-9]*}"}
    builtin printf %s "${entry:2}" | @BELAY@ __record $$ $guess ${1-} >/dev/null
    # A machine was rewound to this moment. As after Ctrl-C, the shell drops the line.
    if (($? == 3)); then builtin kill -INT $$ $BASHPID; fi
}

__belay_end() {
    local code=$?
    if [[ $__belay_ran == 1 ]]; then
        @BELAY@ __record $$ --exit "${1:-$code}" </dev/null >/dev/null || :
    fi
    __belay_ran=0
    __belay_entry=$(HISTTIMEFORMAT= builtin history 1)
    return "$code"
}

# No prompt follows a line that ends the shell. If the terminal was closed, the status is still the previous line's.
__belay_exit() {
    local code=$?
    if [[ -t 0 ]]; then __belay_end "$code"; else __belay_end 129; fi
    return "$code"
}

# An earlier trap still runs.
__belay_trap_exit() {
    eval "set -- $(trap -p EXIT)"
    trap "__belay_exit && :; ${3-}" EXIT
}

# Before bash 4.4, as on macOS, only the DEBUG trap runs ahead of a command. It also runs ahead of each part of a line, and of
# the prompt's own commands, so it acts only once after each prompt.
__belay_debug() {
    [[ $__belay_armed == 1 && -z ${COMP_LINE-} ]] || return 0
    __belay_armed=0
    [[ $__belay_options == *T* ]] || set +T
    # After an empty line, the next command is the first of the prompt's.
    [[ $BASH_COMMAND == __belay_end* ]] && return
    # A command substitution in the prompt.
    ((BASH_SUBSHELL > 0)) && [[ ! -t 1 && $(HISTTIMEFORMAT= builtin history 1) == "$__belay_entry" ]] && return
    __belay_begin --part || :
}

if [[ $- == *i* ]]; then
    # `exec bash` has started this shell in place of one that recorded that line.
    if [[ ${__belay_shell-} == "$$" && -z ${__belay_ran-} ]]; then __belay_ran=1 && __belay_end 0; fi
    export __belay_shell=$$
    : "${__belay_ran=0}" "${__belay_entry=}" "${__belay_previous=-1}" "${__belay_number=-1}"
    if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] < 404)); then
        if [[ ${PROMPT_COMMAND-} != *__belay_armed* ]]; then
            # A file that is sourced cannot see an earlier trap, so the first prompt adds to it. The last argument keeps `$_`.
            # `set -T` takes the trap into a line that begins with a subshell.
            __belay_armed=0
            PROMPT_COMMAND=${PROMPT_COMMAND:+$PROMPT_COMMAND$'\n'}'__belay_trap=$(trap -p DEBUG)
[[ $__belay_trap == *__belay_debug* ]] || {
    __belay_trap=${__belay_trap#trap -- } && eval "__belay_trap=${__belay_trap% DEBUG}"
    trap "__belay_debug \"\$_\"; $__belay_trap" DEBUG
}
__belay_options=$- __belay_ran=1 __belay_previous=0
set -T
__belay_armed=1'
        fi
    elif [[ ${PS0-} != *__belay_begin* ]]; then
        # The shell expands this between reading a line and running it. The slice is empty, and only sets variables.
        PS0=${PS0-}'${PS0:(__belay_previous=__belay_number,__belay_number=HISTCMD,__belay_ran=1):0}$(__belay_begin)'
        __belay_trap_exit
    fi
    # The hook passes on the command's status, and `&& :` keeps that from ending a shell under `set -e`.
    if [[ ${PROMPT_COMMAND[*]-} == *__belay_end* ]]; then
        :
    elif ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 501)); then
        # Each element sees the command's own status. The first is left to scripts that assign a string.
        PROMPT_COMMAND=("${PROMPT_COMMAND[@]-}" '__belay_end && :')
    else
        PROMPT_COMMAND='__belay_end && :'${PROMPT_COMMAND:+$'\n'$PROMPT_COMMAND}
    fi
fi
