//! Tests of the risk and targets of command lines, and of masking the credentials in them.

use proptest::prelude::*;

use super::Effect::{Destructive, ReadOnly, Unknown};
use super::Reach::{Files, System, World};
use super::*;
use crate::masking::mask;

fn judge(line: &str) -> (Risk, Targets) {
    let home = Some(Path::new("/home/me"));
    Risk::of(line, Place { root: Path::new("/app"), directory: Path::new("/app/src"), home })
}

fn risk(line: &str) -> Risk {
    judge(line).0
}

/// The paths that a line changes. `None` if the line may change other paths too.
fn all_targets(line: &str) -> Option<String> {
    let Targets { paths, is_complete, .. } = judge(line).1;
    let mut paths = Vec::from_iter(paths.iter().map(|target| target.path.display().to_string()));
    paths.dedup();
    is_complete.then(|| paths.join(" "))
}

#[test]
fn plain_file_commands_name_all_that_they_change() {
    for (line, paths) in [
        ("sed -i 's/a/b/' a.py", "/app/src/a.py"),
        ("sed -i.bak -e 1d a", "/app/src/a /app/src/a.bak"),
        ("rm -rf -- ../build 'a b'", "/app/build /app/src/a b"),
        ("mkdir -p a && cd a && touch b; echo c >> ../d", "/app/src/a /app/src/a/b /app/src/d"),
        ("(cd a; rm b); rm c", "/app/src/a/b /app/src/c"),
        ("sh -c 'cd a; rm b'; mv c d", "/app/src/a/b /app/src/c /app/src/d"),
        ("cat > a <<'END'\nrm b\nEND", "/app/src/a"),
        ("grep a b | sort | tee c > /dev/null", "/app/src/c"),
        ("echo a >> ~/.bashrc; rm \"$HOME/b\" '~/c'", "/home/me/.bashrc /home/me/b /app/src/~/c"),
        ("sqlite3 app.db 'drop table a'", "/app/src/app.db"),
        ("git config --global user.name a", "/home/me/.gitconfig /home/me/.config/git/config"),
        ("ls -l", ""),
    ] {
        assert_eq!(all_targets(line).as_deref(), Some(paths), "{line}");
    }
}

#[test]
fn whatever_is_not_understood_may_change_any_path() {
    let lines = r#"rm *.o
        rm $A
        rm {a,b}
        rm $(cat list)
        rm a/../b
        cat list | xargs rm
        find . -exec rm {} +
        touch a && make
        ./rm a
        sed -i 'w out' a
        sed -i "s/a/$B/" a
        cp -t a b
        cd $A && rm b
        cd - && rm b
        pushd a; popd; rm b
        if true; then cd a; fi; rm b
        for a in 1 2; do rm b; cd c; done
        env -C a rm b
        HOME=/a; rm ~/b
        rm ~other/a
        echo a > $B
        cat script | sqlite3 app.db
        sqlite3 app.db '.once out' 'select 1'
        sqlite3 app.db "attach 'b' as b"
        echo 'rm a' | sh
        ssh a.example rm b
        rm a; echo 'unclosed"#;
    for line in lines.lines().map(str::trim) {
        assert_eq!(all_targets(line), None, "{line}");
    }
}

#[test]
fn only_what_surely_reads_is_a_query() {
    for line in [
        "psql -c 'select * from a'",
        "redis-cli -p 1 get a",
        "curl -s localhost/a | jq .",
        "sqlite3 a.db .tables",
    ] {
        assert!(judge(line).1.is_query, "{line}");
    }
    for line in [
        "psql -c 'select 1; drop table a'",
        "psql -f a",
        "redis-cli del a",
        "curl -d a b",
        "curl a > b",
        "curl -O a",
    ] {
        assert!(!judge(line).1.is_query, "{line}");
    }
}

#[test]
fn what_writes_outside_the_project_is_marked() {
    check(
        Unknown,
        System,
        "pip install --user black
        python3.12 -m pip install --user black
        npm i -g tsx
        npm link
        yarn global add a
        pipx install black
        uv tool install ruff
        cargo +nightly install just
        go install example.org/a@latest
        git config --global user.name a
        git -C ../../other commit -am a
        sed -i s/a/b/ ~/.bashrc a
        sqlite3 ~/a.db 'insert into a values (1)'",
    );
    let is_all_named = |line| !judge(line).1.has_other_effects;
    assert!(is_all_named("echo a >> ~/.bashrc && make") && is_all_named("rm -r ../../notes"));
    assert!(!is_all_named("rm ~/a; kill 1") && !is_all_named("rm ~/*.log"));
}

/// Asserts the risk of each command in `lines`. Each line is one command, in which `⏎` stands for a line break.
#[track_caller]
fn check(effect: Effect, reach: Reach, lines: &str) {
    let lines = lines.lines().map(|line| line.trim().replace('⏎', "\n"));
    let wrong: Vec<_> =
        lines.map(|line| (risk(&line), line)).filter(|(found, _)| *found != Risk { effect, reach }).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn what_destroys_is_found_however_it_is_wrapped() {
    check(
        Destructive,
        Files,
        r#"rm -rf build
        /bin/rm ../data --recursive
        rm *.db
        \rm -fR "a b"
        sudo -u app env A=1 timeout -s KILL 5 nice rm -r a
        bash -euc 'cd ..; sh -c "rm -rf a"'
        sh -c $'echo a\nrm -rf b'
        eval rm -rf a
        ls | xargs -n 1 -I{} rm -r {}
        find . -name '*.log' -delete
        find . -exec rm {} \;
        echo "$(rm -rf a)"
        echo `rm -rf a`
        echo ${A:-$(rm -rf a)}
        A=$(rm -rf a) true
        diff <(rm -rf a) b
        [[ -n $(rm -rf a) ]]
        cat <<END⏎$(rm -rf a)⏎END
        bash <<'END'⏎rm -rf a⏎END
        echo 'rm -rf a' | sh
        if true; then for a in b; do case c in c) rm -rf a;; esac; done; fi
        wipe() { rm -rf a; }
        rm -rf a; echo 'unclosed
        echo > config.py
        cat a >& b
        { echo a; } &> notes
        echo a | tee notes
        git -C .. reset --hard HEAD~1
        git clean -fdx
        git checkout -- .
        sqlite3 app.db 'DROP TABLE users'
        echo 'delete from users;' | sqlite3 app.db
        truncate -s 0 log"#,
    );
    check(
        Destructive,
        System,
        "rm -rf ../../other
        rm -rf ~/notes
        rm -rf \"$HOME/notes\"
        cd /etc && rm -rf a
        dd if=/dev/zero of=/dev/sda
        echo a > /dev/sda
        sudo mkfs.ext4 /dev/sdb1
        psql -c 'truncate orders'
        psql -h localhost <<END⏎drop   table a;⏎END
        redis-cli FLUSHALL
        docker system prune",
    );
    check(
        Destructive,
        World,
        "git push --force
        git push origin +main
        git push origin :old
        psql -h db.example -c 'drop database a'
        kubectl delete pod a
        aws ec2 terminate-instances
        curl -X DELETE https://a.example/1
        ssh -p 22 a.example rm -rf /srv",
    );
}

#[test]
fn what_only_reads_or_only_mentions_harm_is_not_marked() {
    check(
        ReadOnly,
        Files,
        r#"ls -la /etc | grep -v rm | sort | head
        echo rm -rf / # rm -rf /
        echo '$(rm -rf a)' "a > b"
        cat <<'END'⏎$(rm -rf a)⏎END
        grep -r 'DROP TABLE' . 2>/dev/null >&2
        git status && git -c a=b log --oneline; git branch -a
        git push --dry-run
        sed -n 1,20p a
        find . -name a -exec cat {} +
        cd /; command -v rm
        belay undo -y"#,
    );
    check(
        Unknown,
        Files,
        "make test
        rm notes
        ./ls
        ./bin/test
        ./scripts/watch
        bash deploy.sh -c test
        sudo -i
        echo a >> log
        git commit -m 'rm -rf everything'
        git checkout -b topic
        (cd /tmp; ls); touch a
        cp /etc/hosts .
        sed -i s/a/b/ a
        sqlite3 app.db 'delete from users where id = 1'
        curl -fsS https://a.example
        kubectl get pods",
    );
    check(
        Unknown,
        System,
        "sudo apt-get install jq\nkill 12\ncp a /etc/a\ncurl -d a=1 localhost:8000\nnpm i -g a",
    );
    check(
        Unknown,
        World,
        "git push\nnpm publish\ncurl -sd a=1 https://a.example\ngh pr create\nrsync -a . b:c",
    );
}

#[test]
fn lines_built_to_exhaust_a_parser_are_judged_all_the_same() {
    for (open, close) in
        [("$(", ")"), ("(", ")"), ("{ ", "; }"), ("if true; then ", "; fi"), ("sudo ", ""), ("eval ", "")]
    {
        for depth in [7, 3000] {
            let line = format!("{}rm -rf a{}", open.repeat(depth), close.repeat(depth));
            assert_ne!(risk(&line).effect, ReadOnly, "{open} {depth}");
        }
    }
}

#[test]
fn nested_cases_are_judged_without_the_parser() {
    for opening in ["case a in a) ", "case a in a)"] {
        assert_eq!(
            risk(&format!("{}rm -rf x{}", opening.repeat(60), " ; esac".repeat(60))).effect,
            Destructive
        );
    }
}

#[test]
fn credentials_are_masked_and_the_rest_of_the_line_stays() {
    let token = |prefix: &str| format!("{prefix}{}", "A1".repeat(18));
    for (line, masked) in [
        ("export API_KEY=hunter2; make", "export API_KEY=***; make"),
        ("PGPASSWORD='hunter 2' psql", "PGPASSWORD=*** psql"),
        ("sh -c 'AWS_SECRET_ACCESS_KEY=a/b+c aws s3 ls'", "sh -c 'AWS_SECRET_ACCESS_KEY=*** aws s3 ls'"),
        ("tool --password hunter2 --auth-token=hunter2 a", "tool --password *** --auth-token=*** a"),
        ("git clone https://me:hun@ter2@a.example/b", "git clone https://me:***@a.example/b"),
        (
            "curl -H 'Authorization: Bearer hunter2' -u me:hunter2 a",
            "curl -H 'Authorization: Bearer ***' -u me:*** a",
        ),
        (
            "curl 'a.example/?token=hunter2&b=1' -H 'X-Api-Key: hunter2'",
            "curl 'a.example/?token=***&b=1' -H 'X-Api-Key: ***'",
        ),
        (r#"curl -d '{"password": "hunter2"}'"#, r#"curl -d '{"password": ***}'"#),
        (
            "curl -H 'PRIVATE-TOKEN: x' -H 'Cookie: a=1; b=2' -H 'Authorization: x'",
            "curl -H 'PRIVATE-TOKEN: ***' -H 'Cookie: ***' -H 'Authorization: ***'",
        ),
        (
            "APP_KEY=x SECRET_KEY_BASE=x aws configure set aws_secret_access_key x",
            "APP_KEY=*** SECRET_KEY_BASE=*** aws configure set aws_secret_access_key ***",
        ),
        (r"sh -c 'PGPASSWORD='\''hunter2'\'' psql'", "sh -c 'PGPASSWORD=*** psql'"),
        (
            "[a]\naws_secret_access_key = x\n  oauth_token: x\n- API_KEY = \"x\"",
            "[a]\naws_secret_access_key = ***\n  oauth_token: ***\n- API_KEY = ***",
        ),
        ("mysql -u root -phunter2 shop", "mysql -u root -p*** shop"),
        ("psql -c \"ALTER USER a PASSWORD 'hunter2'\"", "psql -c \"ALTER USER a PASSWORD ***\""),
        (&format!("echo {} {}", token("ghp_"), token("sk-")), "echo *** ***"),
        (
            "echo '-----BEGIN PRIVATE KEY-----\nabc\n-----END PRIVATE KEY-----' > k",
            "echo '-----BEGIN PRIVATE KEY-----***' > k",
        ),
    ] {
        assert_eq!(mask(line), masked);
    }
    for line in [
        "TOKEN=$(cat file) run --token \"$TOKEN\"",
        "grep -r password src",
        "run --max-tokens=5 http://a:80/b@c",
        "mkdir -p a",
        r#"grep "password=" a && rm -rf "b""#,
        r#"curl -H "Authorization: Bearer $TOKEN""#,
        "psql --no-password shop",
        "docker run --name mysql -p3306:3306",
    ] {
        assert_eq!(mask(line), line);
    }
}

proptest! {
    #[test]
    fn no_noise_on_a_later_line_hides_a_command_or_a_credential(noise in r#"(rm|sh|-c|git|sudo|token=|é|[ $(){}`'"<>|&;\\\n\[\]=-]){0,30}"#) {
        let line = format!("TOKEN=hunter2 true\nrm -rf a\n{noise}");
        prop_assert_eq!(risk(&line).effect, Destructive);
        prop_assert!(mask(&line).starts_with("TOKEN=*** true\nrm -rf a\n"));
    }
}
