# Records commands in belay's sandboxes.
__belay_begin() {
    __belay_ran=1
    builtin print -rn -- "${1:-$3}" | @BELAY@ __record $$ >/dev/null
    # A machine was rewound to this moment. As after Ctrl-C, the shell drops the line.
    if (( $? == 3 )); then builtin kill -INT $$; fi
    return 0
}

__belay_end() {
    local code=${1:-$?}
    if (( ${__belay_ran:-0} )); then
        __belay_ran=0
        @BELAY@ __record $$ --exit $code </dev/null >/dev/null
    fi
    return 0
}

# No prompt follows a line that ends the shell. If the terminal was closed, the status is not the line's.
__belay_exit() {
    local code=$?
    [[ -t 0 ]] || code=129
    __belay_end $code
}

# `exec zsh` has started this shell in place of one that recorded that line.
if [[ ${__belay_shell-} == $$ && -z ${__belay_ran-} ]]; then __belay_ran=1 && __belay_end 0; fi
export __belay_shell=$$

autoload -Uz add-zsh-hook
add-zsh-hook preexec __belay_begin
add-zsh-hook precmd __belay_end
add-zsh-hook zshexit __belay_exit
