# Records commands in belay's sandboxes.
__belay_begin() {
    __belay_ran=1
    builtin print -rn -- "${1:-$3}" | @BELAY@ __record $$ >/dev/null
    # A machine was rewound to this moment. As after Ctrl-C, the shell drops the line.
    if (( $? == 3 )); then builtin kill -INT $$; fi
    return 0
}

__belay_end() {
    local code=$?
    if (( ${__belay_ran:-0} )); then
        __belay_ran=0
        @BELAY@ __record $$ --exit $code </dev/null >/dev/null
    fi
    return 0
}

autoload -Uz add-zsh-hook
add-zsh-hook preexec __belay_begin
add-zsh-hook precmd __belay_end
add-zsh-hook zshexit __belay_end
