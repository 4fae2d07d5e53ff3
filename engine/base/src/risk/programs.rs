//! Rates the risk of a single program from its name and arguments.

use super::Effect::{self, Destructive, ReadOnly, Unknown};
use super::Reach::{self, Files, System, World};
use super::shell::{Claim, Walk};
use super::targets;

const READERS: &str = ": [ ag basename bat belay cat clear cmp column comm cut df diff dirname du echo egrep exit false \
    fgrep file free grep head hexdump history id jobs jq less ls lsof man md5sum more netstat nl nproc od pgrep printenv \
    printf ps pwd readlink realpath rg seq sha1sum sha256sum sleep ss stat strings tac tail test top tr true type uname \
    uptime wc whereis which whoami";
const GIT_READERS: &str =
    "blame cat-file describe diff grep log ls-files ls-tree rev-list rev-parse shortlog show status";
const SYSTEM_DIRECTORIES: &str = "/bin /sbin /usr/bin /usr/sbin /usr/local/bin";
const SHELLS: &str = "sh bash zsh dash ash ksh";
const DATABASES: &str =
    "psql mysql mariadb sqlite3 duckdb redis-cli valkey-cli mongosh mongo clickhouse-client";
const DISK_TOOLS: &str = "blkdiscard fdisk gdisk mke2fs mkfs mkswap parted sfdisk sgdisk wipefs";
const SYSTEM_PACKAGES: &str = "apk apt apt-get brew dnf dpkg pacman rpm snap yum zypper";
/// Programs that act on another host, whatever their arguments.
const MESSENGERS: &str = "ansible-playbook ftp mail mailx scp sendmail sftp twine";
const CLOUDS: &str = "aws az flyctl gcloud gh glab gsutil helm heroku kubectl pulumi terraform tofu vercel";

/// Programs that run another program. Each entry has the wrapper's name, its options that take a value, and the number
/// of operands that come before the wrapped program's name.
const WRAPPERS: [(&str, &str, usize); 15] = [
    ("sudo", "-u -g -h -p -C -D -R -T -U --user --group", 0),
    ("doas", "-u -C", 0),
    ("env", "-u -C --unset --chdir", 0),
    ("xargs", "-a -d -E -I -L -n -P -s", 0),
    ("timeout", "-k -s", 1),
    ("nice", "-n", 0),
    ("ionice", "-c -n", 0),
    ("stdbuf", "-i -o -e", 0),
    ("time", "-f -o", 0),
    ("exec", "-a", 0),
    ("nohup", "", 0),
    ("setsid", "", 0),
    ("builtin", "", 0),
    ("busybox", "", 0),
    ("chroot", "", 1),
];

fn is_in(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|own| own == word)
}

#[derive(Clone, Copy)]
struct Arguments<'a>(&'a [String]);

impl<'a> Arguments<'a> {
    /// Whether the arguments have one of the short options in `letters`, alone or combined as in `-rf`, or
    /// one of the `long` options.
    fn has(self, letters: &str, long: &str) -> bool {
        self.0.iter().take_while(|word| *word != "--").any(|word| match word.strip_prefix('-') {
            Some(rest) if rest.starts_with('-') => {
                is_in(long, rest[1..].split('=').next().unwrap_or_default())
            }
            Some(rest) => {
                rest.chars().take_while(char::is_ascii_alphanumeric).any(|letter| letters.contains(letter))
            }
            None => false,
        })
    }

    fn any(self, words: &str) -> bool {
        self.0.iter().any(|word| is_in(words, word))
    }

    fn operands(self) -> impl DoubleEndedIterator<Item = &'a str> {
        self.0.iter().map(String::as_str).filter(|word| !word.starts_with('-'))
    }

    /// The arguments from the first operand on. Each option in `valued` takes the next word as its value.
    fn after_options(self, valued: &str) -> &'a [String] {
        let mut rest = self.0;
        while let [word, later @ ..] = rest
            && (word.starts_with('-') || word.contains('=') && !word.contains(' '))
        {
            rest = if is_in(valued, word) { later.get(1..).unwrap_or_default() } else { later };
        }
        rest
    }
}

impl Walk<'_> {
    /// Walks the program that `words` run. `input` is its standard input, as far as the command line shows it.
    pub(super) fn program(&mut self, words: &[String], input: &str) {
        let Some((name, arguments)) = words.split_first() else { return };
        self.outline.programs.push(words.to_vec());
        // A script in the project is not the system's program of that name.
        let (directory, name) =
            name.rsplit_once('/').map_or((None, &**name), |(directory, name)| (Some(directory), name));
        let arguments = Arguments(arguments);
        if directory.is_some_and(|directory| !is_in(SYSTEM_DIRECTORIES, directory)) && name != "belay" {
            self.doubt();
            return self.indirectly(|walk| walk.named(name, arguments, input));
        }
        self.named(name, arguments, input);
    }

    fn named(&mut self, name: &str, arguments: Arguments, input: &str) {
        if let Some((_, valued, skipped)) = WRAPPERS.iter().find(|(own, ..)| *own == name) {
            let words = arguments.after_options(valued).get(*skipped..).unwrap_or_default();
            let own = Arguments(&arguments.0[..arguments.0.len() - words.len()]);
            self.targets.starts_background |= name == "setsid";
            return match name {
                // Without a command, these wrappers start a shell.
                "sudo" | "doas" | "chroot" if words.is_empty() => self.doubt(),
                "xargs" | "chroot" => self.indirectly(|walk| walk.nested(words, input)),
                "env" | "sudo" | "time" if own.has("CDRSio", "chdir login output") => {
                    self.indirectly(|walk| walk.nested(words, input));
                }
                _ => self.nested(words, input),
            };
        }
        match name {
            _ if is_in(READERS, name) => {}
            "command" if arguments.0.first().is_some_and(|first| is_in("-v -V", first)) => {}
            "command" => self.nested(arguments.after_options(""), input),
            "cd" | "pushd" if arguments.0.is_empty() => self.enter(Some("~").filter(|_| name == "cd")),
            "cd" | "pushd" | "popd" => self.enter(arguments.operands().next().filter(|_| name != "popd")),
            "eval" | "watch" => _ = self.line(&arguments.after_options("-n").join(" ")),
            "su" => self.indirectly(|walk| walk.apart(|walk| walk.shell(arguments, input))),
            _ if is_in(SHELLS, name) => self.apart(|walk| walk.shell(arguments, input)),
            "ssh" => {
                let line =
                    arguments.after_options("-i -J -l -L -o -p -R -F").get(1..).unwrap_or_default().join(" ");
                self.indirectly(|walk| _ = walk.apart(|walk| walk.line(&line)));
                self.judge(|walk| walk.note(Unknown, World), Claim::default());
            }
            "find" => self.find(arguments),
            _ => {
                let claim = self.claim(name, arguments.0, input);
                self.judge(|walk| walk.plain(name, arguments, input), claim);
            }
        }
    }

    fn claim(&self, name: &str, arguments: &[String], input: &str) -> Claim {
        let is_guess = self.is_piped && is_in(DATABASES, name);
        let all = targets::of_program(name, arguments, input).filter(|_| !is_guess);
        Claim {
            is_complete: all.is_some(),
            paths: all.unwrap_or_else(|| targets::some_of_program(name, arguments)),
            is_query: !is_guess && targets::is_query(name, arguments, input),
            inserts_nothing: targets::inserts_nothing(name, arguments, input),
        }
    }

    /// Records the risk of a program that does not run another program.
    fn plain(&mut self, name: &str, arguments: Arguments, input: &str) {
        match name {
            "git" => self.git(arguments),
            "rm" | "rmdir" | "unlink" | "shred" | "truncate" | "mv" | "touch" | "mkdir" | "tee" | "chmod"
            | "chown" | "chgrp" => {
                let is_destructive = match name {
                    "rm" => {
                        arguments.has("rR", "recursive")
                            || arguments.operands().any(|path| path.contains('*'))
                    }
                    "chmod" | "chown" | "chgrp" => arguments.has("R", "recursive"),
                    "tee" => !arguments.has("a", "append"),
                    _ => is_in("shred truncate", name),
                };
                let effect = if is_destructive { Destructive } else { Unknown };
                // Record the effect even if there are no operands, because `xargs` and `find` supply the paths.
                self.note(if name == "tee" { ReadOnly } else { effect }, Files);
                arguments.operands().for_each(|path| self.touch(effect, path));
            }
            "cp" | "ln" | "install" | "rsync" => {
                let effect = if arguments.0.iter().any(|word| word.starts_with("--del")) {
                    Destructive
                } else {
                    Unknown
                };
                match arguments.operands().next_back() {
                    Some(target) if name == "rsync" && target.contains(':') => self.note(effect, World),
                    target => self.touch(effect, target.unwrap_or(".")),
                }
            }
            "sed" if arguments.has("i", "in-place") => {
                self.touch(Unknown, arguments.operands().next_back().unwrap_or("."));
                let paths = targets::of_program(name, arguments.0, input).unwrap_or_default();
                paths.iter().for_each(|target| self.reach(&target.path.to_string_lossy()));
            }
            "dd" => arguments
                .0
                .iter()
                .filter_map(|word| word.strip_prefix("of="))
                .for_each(|path| self.touch(Destructive, path)),
            _ => {
                match judge(name, arguments, input) {
                    (Unknown, Files) => self.touch(Unknown, "."),
                    (effect, reach) => self.note(effect, reach),
                }
                let paths = targets::of_program(name, arguments.0, input).unwrap_or_default();
                paths.iter().for_each(|target| self.reach(&target.path.to_string_lossy()));
            }
        }
    }

    fn shell(&mut self, arguments: Arguments, input: &str) {
        let script =
            arguments.0.iter().position(|word| Arguments(std::slice::from_ref(word)).has("c", "command"));
        // After an operand, `-c` may be an option of the script and not of the shell.
        if script.is_some_and(|at| Arguments(&arguments.0[..at]).operands().next().is_some()) {
            self.doubt();
        }
        match script.and_then(|at| Arguments(&arguments.0[at + 1..]).operands().next()) {
            Some(line) => _ = self.line(line),
            None => {
                self.indirectly(|walk| _ = walk.line(input));
                self.judge(|walk| walk.touch(Unknown, "."), Claim::default());
            }
        }
    }

    fn find(&mut self, arguments: Arguments) {
        let top = arguments.operands().next().unwrap_or(".");
        let deletes = |walk: &mut Self| walk.judge(|walk| walk.touch(Destructive, top), Claim::default());
        if arguments.any("-delete") {
            deletes(self);
        }
        if arguments.any("-fprint -fprint0 -fprintf -fls") {
            self.doubt();
        }
        for action in arguments.0.split(|word| is_in("-exec -execdir -ok -okdir", word)).skip(1) {
            let words = action.split(|word| is_in("; +", word)).next().unwrap_or_default();
            self.indirectly(|walk| walk.nested(words, ""));
            // `find` recurses, so `rm` is destructive here even without `-r`.
            if words.first().is_some_and(|name| is_in("rm unlink", name)) {
                deletes(self);
            }
        }
    }

    fn git(&mut self, arguments: Arguments) {
        let Some((verb, rest)) = arguments.after_options("-C -c --git-dir --work-tree").split_first() else {
            return;
        };
        let options = &arguments.0[..arguments.0.len() - rest.len() - 1];
        options.windows(2).filter(|pair| pair[0] == "-C").for_each(|pair| self.run_in(&pair[1]));
        let sets_global_option = targets::sets_global_option(&arguments.0[options.len()..]);
        let rest = Arguments(rest);
        let is_destructive = match verb.as_str() {
            _ if is_in(GIT_READERS, verb) && !rest.has("", "output") => return,
            "branch" | "remote" | "tag"
                if rest.0.iter().all(|word| is_in("-a -v -vv -r -l --list --show-current", word)) =>
            {
                return;
            }
            "push" | "clean" if rest.has("n", "dry-run") => return,
            "push" => {
                let is_forced = rest.has("fd", "force force-with-lease delete mirror prune")
                    || rest.operands().any(|spec| spec.starts_with(['+', ':']));
                return self.note(if is_forced { Destructive } else { Unknown }, World);
            }
            "config" if sets_global_option || rest.has("", "system") => return self.note(Unknown, System),
            "config" if rest.has("", "global") && !rest.has("e", "edit") && !rest.any("edit") => return,
            "send-email" => return self.note(Unknown, World),
            "reset" => rest.has("", "hard"),
            "branch" => rest.has("D", "") || rest.has("d", "delete") && rest.has("f", "force"),
            "checkout" | "switch" => rest.has("f", "force discard-changes") || rest.any("-- ."),
            "restore" => !rest.has("S", "staged") || rest.has("W", "worktree"),
            "rm" => rest.has("r", "") && !rest.has("", "cached"),
            "stash" | "reflog" => rest.any("drop clear expire delete"),
            _ => is_in("clean filter-branch filter-repo", verb),
        };
        self.touch(if is_destructive { Destructive } else { Unknown }, ".");
    }
}

/// The risk of a program that neither runs other programs nor names the files that it changes.
fn judge(name: &str, arguments: Arguments, input: &str) -> (Effect, Reach) {
    let when = |is_destructive| if is_destructive { Destructive } else { Unknown };
    let is_local = |word: &String| ["localhost", "127.0.0.1", "[::1]"].iter().any(|host| word.contains(host));
    let server = if arguments.0.iter().any(is_local) { System } else { World };
    match name {
        _ if is_in(DISK_TOOLS, name.split('.').next().unwrap_or(name)) => {
            (when(!arguments.has("l", "list")), System)
        }
        _ if is_in(DATABASES, name) => {
            let is_remote = arguments.has("h", "host") || arguments.0.iter().any(|word| word.contains("://"));
            let reach = if is_in("sqlite3 duckdb", name) {
                Files
            } else if is_remote {
                server
            } else {
                System
            };
            (when(destroys_data(&format!("{} {input}", arguments.0.join(" ")))), reach)
        }
        "dropdb" | "dropuser" | "pkill" | "killall" | "reboot" | "shutdown" | "poweroff" => {
            (Destructive, System)
        }
        "crontab" => (when(arguments.has("r", "")), System),
        "kill" | "systemctl" | "service" | "mount" | "umount" | "useradd" | "userdel" => (Unknown, System),
        _ if is_in(SYSTEM_PACKAGES, name) => {
            (when(arguments.any("remove purge autoremove uninstall erase del -r -P -R -e")), System)
        }
        "docker" | "podman" if arguments.any("push") => (Unknown, World),
        "docker" | "podman" | "docker-compose" => (
            when(arguments.any("prune rm rmi") || arguments.any("down") && arguments.has("v", "volumes")),
            System,
        ),
        "npm" | "pnpm" | "yarn" | "cargo" | "gem" | "poetry" | "uv"
            if arguments.any("publish unpublish yank push") =>
        {
            (when(arguments.any("unpublish yank")), World)
        }
        _ if installs_outside(name, arguments) => (Unknown, System),
        "curl" | "wget" => {
            let method = |methods| {
                arguments
                    .0
                    .iter()
                    .any(|word| is_in(methods, word.trim_start_matches("-X").trim_start_matches("--method=")))
            };
            let has_body = name == "curl"
                && arguments.has("dFT", "data data-raw data-binary data-urlencode json form upload-file")
                || arguments.has("", "post-data post-file");
            if has_body || method("POST PUT PATCH DELETE") {
                (when(method("DELETE")), server)
            } else {
                (Unknown, Files)
            }
        }
        _ if is_in(MESSENGERS, name) => (Unknown, World),
        _ if is_in(CLOUDS, name) => {
            let verbs = || arguments.operands().take(3).map(|word| word.split('-').next().unwrap_or(word));
            match verbs().any(|verb| is_in("delete destroy uninstall rm rb terminate drain", verb)) {
                true => (Destructive, World),
                false
                    if verbs().any(|verb| {
                        is_in(
                            "describe diff get init list logs ls plan show status validate version view",
                            verb,
                        )
                    }) =>
                {
                    (Unknown, Files)
                }
                false => (Unknown, World),
            }
        }
        "sed" if arguments.has("n", "quiet") && arguments.operands().next().is_some_and(prints_lines) => {
            (ReadOnly, Files)
        }
        "sort" | "tree" if !arguments.has("o", "output") => (ReadOnly, Files),
        "date" | "uniq" | "hostname" if arguments.operands().all(|word| word.starts_with('+')) => {
            (ReadOnly, Files)
        }
        _ => (Unknown, Files),
    }
}

/// Whether a package manager changes the user's or the system's packages, and not the project's.
fn installs_outside(name: &str, arguments: Arguments) -> bool {
    let verb = arguments.operands().find(|word| !word.starts_with('+')).unwrap_or_default();
    let changes = arguments.any("install uninstall upgrade update reinstall inject add remove");
    match name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') {
        "npm" | "pnpm" | "yarn" | "bun" => {
            let is_global = arguments.has("g", "global") || arguments.any("global --location=global");
            (is_global && !is_in("ls list root bin prefix outdated", verb)) || is_in("link unlink", verb)
        }
        "pip" | "python" => changes && arguments.has("", "user break-system-packages"),
        "uv" => changes && (is_in("tool python", verb) || arguments.has("", "system")),
        "cargo" | "go" | "gem" => is_in("install uninstall", verb),
        "pipx" | "rustup" | "conda" | "mamba" | "micromamba" => changes,
        _ => false,
    }
}

/// Whether a sed script only prints a range of lines, as `10,20p` does.
fn prints_lines(script: &str) -> bool {
    script
        .strip_suffix('p')
        .is_some_and(|range| range.chars().all(|c| c.is_ascii_digit() || ",$".contains(c)))
}

fn destroys_data(text: &str) -> bool {
    text.to_ascii_lowercase().split(';').any(|statement| {
        let words: Vec<&str> = statement
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .filter(|word| !word.is_empty())
            .collect();
        let has = |first: &str, seconds: &str| {
            words.windows(2).any(|pair| pair[0] == first && is_in(seconds, pair[1]))
        };
        words.iter().any(|word| is_in("truncate flushall flushdb dropdatabase", word))
            || has("drop", "table database schema column index view user role")
            || statement.contains(".drop(")
            || has("delete", "from") && !words.contains(&"where")
    })
}
