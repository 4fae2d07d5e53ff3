//! Masks what looks like a credential, before a text is stored anywhere.

use std::sync::LazyLock;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;

pub const MASK: &str = "***";
/// The shortest credential that [`mask_given`] searches for. A shorter value would also match inside ordinary words.
const SHORTEST_GIVEN: usize = 6;
/// The name of a credential, in any naming style.
const NAME: &str = concat!(
    r"(?:(?i:[\w.-]*(?:token|secret|passw(?:or)?d|passphrase|[_.-]pass|[_.-]pwd|credentials?",
    r"|(?:api|access|account|app|auth|client|encryption|licen[cs]e|master|private|signing)[_.-]?key)",
    r"(?:[_.-]?(?:key|id|value|base|confirmation|prod|production|staging|dev|test|live|\d+))*)",
    r"|\w*[a-z](?:Pass|Pwd)|[A-Z0-9_]+_KEY)",
);
/// Names that count as a credential's only when their value is a quoted string.
const VAGUE_NAME: &str = r"(?i:pass|pwd|auth|authorization)";
/// The quote or bracket that may follow a name: `"name"`, `env['name']`.
const CLOSE: &str = r#"\\?["'`]?\]?"#;
/// A type between a name and `=`: `name: &'static str`, `name string`, `name[]`.
const TYPE: &str = r"(?:[?!]?[ \t]*:[ \t]*[&\w][&\w<>\[\]?|.' ]*?|[ \t]+(?i:string|text|as string)|\[\d*\])";
const ASSIGN: &str = r"[ \t]*(?::=|=>|\|\|=|\?\??=|<-|=|:)[ \t]*";
/// The prefix that a string literal may have: `b"`, `@"`, `String::from("`.
const OPEN: &str = r"(?:[bru@]|r#|(?:String::from|Some|SecretStr|Secret::new|Buffer\.from)\()?";
/// A quoted string. It must not start with an unescaped `$` in double quotes or backticks, because a variable or
/// substitution only refers to a secret. A quote that is followed by a space is taken for the end of a shell word.
const STRING: &str = concat!(
    r#"(?:'\\''[^']*'\\''|"""[^"]+"""|'''[^']+'''|\\"[^"$\s][^"]*"|"[^"$\s](?:[^"\\]|\\.)*""#,
    r#"|'[^'\s][^']*'|`[^`$\s][^`\s]*`|“.+?”|‘.+?’)"#,
);
/// One unquoted shell word.
const WORD: &str = r#"[^\s"'`$;&|<>=:-][^\s"'`;&|]*"#;
/// Any name that contains a word such as "token" or "key". It counts only before a value that looks random.
const LOOSE_NAME: &str = concat!(
    r"(?:[\w.-]*(?:Token|Secret|Pass(?:word)?|Pwd|Key|Credential|Auth)s?(?:[A-Z_][\w]*)?",
    r"|(?i:(?:[\w.-]*[_.-]|require|api)?(?:token|secret|pass(?:word)?|pwd?|key|credential|auth|pat)s?(?:[_-][\w-]*)?))",
);
/// The punctuation and keywords that languages and file formats put between a [`LOOSE_NAME`] and its value.
const GLUE: &str = r#"(?:[ \t"'*:=()\[\]{<>,!-]|byte|CDATA|/key|string|f"|\w+",){1,16}"#;
/// A value that looks random, because it has a digit next to a letter.
const RANDOM: &str = r"[A-Za-z0-9+@#%^$]*(?:[A-Za-z]\d|\d[A-Za-z])[\w+/=@!#%^$-]*";
const BARE: &str = r#"[^\s"'$][^\s"']*"#;
const NAMED: &str = "token secret pass pwd key credential auth";
/// Words that often follow a credential's name in code or in messages, and are not secrets.
const PLAIN_WORDS: &str = "*** any await bool boolean bytes false function int lambda new nil none not null number \
    optional required str string text the true undefined yes no read write ok passed failed error skipped";

/// One form of secret. The secret starts after the regex's first group, and ends at the second group or, if there is
/// none, at the end of the match.
struct Pattern {
    /// Lower-case words, one of which is in every match. The regex is compiled only for a text that has one of them,
    /// because compiling all patterns would take much of a hook's running time.
    cues: &'static str,
    regex: LazyLock<Regex>,
    /// Whether a match is not a secret after all. The arguments are the first group, the value, and the text after it.
    is_harmless: fn(&str, &str, &str) -> bool,
}

macro_rules! patterns {
    ($($cues:expr => $source:literal $(unless $is_harmless:ident)?,)*) => {
        [$(Pattern {
            cues: $cues,
            regex: LazyLock::new(|| compile(&format!($source))),
            is_harmless: patterns!(@ $($is_harmless)?),
        }),*]
    };
    (@) => { |_, _, _| false };
    (@ $is_harmless:ident) => { $is_harmless };
}

static PATTERNS: [Pattern; 20] = patterns! {
    "-----begin" => r"(-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----)(?:(?:\s|\\[nr])(?s:.*?)-----END [A-Z ]*-----|(?:(?:\s|\\[nr])+[A-Za-z0-9+/=]+)+)",
    "://" => r"(://)[\w-]{{16,}}(@)",
    "@tcp(" => r"(\w:)[^\s:@]+(@tcp\()",
    "://" => r#"(://[^/\s:@]*:)[^/\s"'$][^/\s"']*(@)"#,
    "authorization: bearer key: token:" => r"(?i)(authorization:\s*(?:basic|token)\s+|\bbearer\s+|\b\w+-[\w-]*(?:key|token):[ \t]*){BARE}" unless is_word,
    "authorization:" => r#"(?i)(authorization:\s*){BARE}(["']|$)"#,
    "cookie:" => r#"(?i)(cookie:\s*)[^\s"'$][^"'\n]*"#,
    NAMED => r"(\b(?:{NAME}|{VAGUE_NAME}){CLOSE}(?:{TYPE}?[ \t]*=\s*(?:\(\s*)?|{ASSIGN}){OPEN}){STRING}",
    NAMED => r"(\b{NAME}:[ \t]*[|>][-+]?\r?\n[ \t]+)[^\r\n]+",
    NAMED => r"(\b{NAME}{CLOSE}{ASSIGN}){WORD}" unless is_code,
    "token secret pass pwd key credential auth pat pw" => r"(\b{LOOSE_NAME}{GLUE}){RANDOM}" unless is_not_assigned,
    "token secret pass key identified" => r"(--{NAME}\s+|secret_access_key\s+|\b(?i:password|identified by)\s+\B|(?:ENV|ARG|setenv|setx|set -[gxU]+|#define)[ \t]+{NAME}[ \t]+)(?:{STRING}|{WORD})" unless is_switch,
    r#"env( env. define( property( put( set( get( fetch( default( header("# => r#"((?i:env|\.get|\.set|\.put|\.fetch|define|property|default|header)\(\s*["'](?:{NAME}|Authorization)["']\s*,\s*){STRING}"#,
    "|| ??" => r"(\b(?:env|ENV)(?:\.|\[.){NAME}{CLOSE}\s*(?:\|\||\?\?)\s*){STRING}",
    "</" => r"(<{NAME}>)[^<\s$][^<]*(</)",
    "value" => r#"(\b(?i:name|key)["']?[ \t]*[:=][ \t]*["']?{NAME}["']?,?\s+["']?(?i:value)["']?[ \t]*[:=][ \t]*)(?:{STRING}|{WORD})"#,
    "password passphrase secret token key" => r"(\b(?:{NAME}|(?i:(?:api|access|secret|private) key))[ \t]+(?:is|was)[ \t]+|\b(?i:(?:api|access|secret|private) key)[ \t]*[:=][ \t]*|\b(?i:password|passphrase)[ \t]+)(?:{STRING}|{WORD})" unless is_prose,
    "sshpass mysql mariadb redis-cli login curl" => r#"(\b(?:sshpass\b[^|;&\n]*?\s-p\s*|(?:mysql|mysqldump|mariadb)\b[^|;&\n]*?\s-p|redis-cli\b[^|;&\n]*?\s-a\s+|[a-z] login\b[^|;&\n]*?\s-p\s+))(?:{STRING}|{WORD})"# unless is_port_pair,
    "curl" => r#"(\bcurl\b[^|;&]*?\s(?:-u|--user)[ =]?["']?[^\s:"']*:){BARE}"#,
    "sk- k_live_ k_test_ whsec_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- xox hf_ aiza npm_ akia asia eyj" => r"()\b(?:(?:sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|hf_|AIza)[\w-]{{20,}}|npm_[A-Za-z0-9]{{36}}|A[KS]IA[A-Z0-9]{{16}}|eyJ[\w-]{{8,}}\.[\w-]{{8,}}\.[\w-]*)",
};

fn compile(source: &str) -> Regex {
    // Without Unicode's tables a pattern is compiled in a fraction of the time.
    let mut builder = Regex::builder();
    builder.syntax(syntax::Config::new().unicode(false).utf8(false));
    builder.configure(Regex::config().utf8_empty(false).onepass(false).auto_prefilter(false));
    builder.build(source).expect("the patterns are valid")
}

/// Whether the assigned value is code rather than a secret: a type, a count, a call or another variable.
fn is_code(assignment: &str, value: &str, rest: &str) -> bool {
    let name = assignment.trim_end_matches(|c: char| !c.is_alphanumeric()).to_ascii_lowercase();
    let word = value.trim_end_matches([',', ')', ']', '}', ':', '.']).to_ascii_lowercase();
    let is_count = ["token", "token_id"].iter().any(|own| name.ends_with(own)) && word.parse::<u16>().is_ok();
    let is_identifier =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_alphabetic() || b"_.:!?".contains(&byte));
    let is_call = value.split_once(['(', '[', '<']).is_some_and(|(callee, _)| is_identifier(callee));
    let is_member = word.rsplit_once('.').is_some_and(|(owner, member)| {
        is_identifier(owner) && (owner.ends_with("env") || NAMED.split(' ').any(|own| member.contains(own)))
    });
    // In a shell assignment or a URL, any text after `=` may be a literal value.
    let is_shell = assignment.ends_with('=') && !assignment.ends_with(" =");
    let is_own_name = name.ends_with(&word) && (!is_shell || value.ends_with([',', ')']));
    let is_type = assignment.ends_with(": ")
        && value.ends_with(',')
        && value.starts_with(char::is_uppercase)
        && is_identifier(&word);
    is_count
        || is_own_name
        || is_type
        || is_member
        || (is_call && (!is_shell || rest.starts_with(['"', '\'']) || value.ends_with("()")))
        || (!is_shell
            && (PLAIN_WORDS.split(' ').any(|own| own == word) || value == "{" || rest.starts_with(" = ")))
        || (value.starts_with(MASK) && word == MASK)
        || (rest.starts_with(['"', '\'']) && ["b", "r", "r#", "u", "f", "@"].contains(&value))
}

/// Whether the value is an ordinary word, as in "Bearer authentication failed".
fn is_word(_: &str, value: &str, _: &str) -> bool {
    PLAIN_WORDS
        .split(' ')
        .chain(["authentication", "token", "tokens", "auth", "scheme"])
        .any(|own| own == value)
}

/// Whether a value is too short to be a secret, is part of an expression, or merely stands near the name.
fn is_not_assigned(before: &str, value: &str, rest: &str) -> bool {
    let is_quoted = before.ends_with(['"', '\'']);
    let is_assigned = is_quoted || before.contains(['=', ':', '>']) || before.starts_with("requirepass");
    value.len() < 7
        || !is_assigned
        || before.contains("::")
        || (!is_quoted && (value.starts_with('$') || rest.starts_with(['(', '.', '[', ':'])))
}

fn is_switch(option: &str, _: &str, _: &str) -> bool {
    option.starts_with("--no-")
}

/// Whether the value is part of a sentence, as in "the token is expired". A secret has quotes around it, or has digits
/// or symbols among its letters.
fn is_prose(_: &str, value: &str, _: &str) -> bool {
    let word = value.trim_end_matches(['.', ',', ')', '!', '?']);
    let has_mixed_signs = word.contains(char::is_alphabetic)
        && word.contains(|c: char| c.is_ascii_digit() || "!@#%^+".contains(c));
    !(has_mixed_signs || value.starts_with(['"', '\'', '`', '“', '‘']))
}

fn is_port_pair(_: &str, value: &str, _: &str) -> bool {
    value
        .split_once(':')
        .is_some_and(|ports| [ports.0, ports.1].iter().all(|port| port.parse::<u16>().is_ok()))
}

impl Pattern {
    fn mask(&self, text: String, hidden: &mut Vec<String>) -> String {
        let (mut masked, mut done) = (String::new(), 0);
        for found in self.regex.captures_iter(&text) {
            let (Some(whole), Some(before)) = (found.get_match(), found.get_group(1)) else { continue };
            let end = found.get_group(2).map_or(whole.end(), |after| after.start);
            let (start, end) = (text.floor_char_boundary(before.end), text.ceil_char_boundary(end));
            if start >= done
                && !(self.is_harmless)(&text[before.start..start], &text[start..end], &text[end..])
            {
                hidden.push(text[start..end].trim_matches(['"', '\'', '`', '\\']).to_owned());
                masked.extend([&text[done..start], MASK]);
                done = end;
            }
        }
        if masked.is_empty() { text } else { masked + &text[done..] }
    }
}

pub fn mask(text: &str) -> String {
    mask_noting(text, &mut Vec::new())
}

/// Finds the credentials in `command` and masks them in its output, where they may appear without their names.
pub fn mask_given(command: &str, printed: String) -> String {
    let mut given = Vec::new();
    mask_noting(command, &mut given);
    given
        .iter()
        .filter(|value| value.len() >= SHORTEST_GIVEN)
        .fold(printed, |printed, value| printed.replace(value, MASK))
}

/// Like [`mask`], and also adds each masked value to `hidden`.
fn mask_noting(text: &str, hidden: &mut Vec<String>) -> String {
    let lower = text.to_ascii_lowercase();
    let cued = PATTERNS.iter().filter(|pattern| pattern.cues.split(' ').any(|cue| lower.contains(cue)));
    cued.fold(text.to_owned(), |text, pattern| pattern.mask(text, hidden))
}

/// Masks all of `value` if `name` is the name of a credential. Otherwise masks `value` like any other text.
pub fn mask_named(name: &str, value: &str) -> String {
    let name = name.to_ascii_lowercase();
    let is_secret = name.ends_with("authorization")
        || name.ends_with("cookie")
        || mask(&format!("{name}=value")).ends_with(MASK);
    if is_secret { MASK.to_owned() } else { mask(value) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_value_is_masked_however_a_language_assigns_it() {
        for line in [
            r#"const db = { apiKey: "@@", port: 1 }"#,
            "print({'api_key': '@@'})",
            r#"settings.py:3:SECRET_KEY = "@@""#,
            "config/app.yml-12-  password: @@",
            "log in with password: @@ and go on",
            "the password is @@.",
            "use the API key: @@",
            "my api key is “@@”",
            "user admin, password @@",
            r#"clientSecret := "@@""#,
            r#"var authToken string = "@@""#,
            "{ :access_token => '@@' }",
            r#"$config['db']['password'] = "@@";"#,
            r#"'secret' => '@@',"#,
            "define('DB_PASSWORD', '@@');",
            r#"const API_KEY: &'static str = "@@";"#,
            r#"let token = String::from("@@");"#,
            r#"api_key: str = b"@@""#,
            r#"private val signingKey: String? = "@@""#,
            r#"string dbPass = @"@@";"#,
            r#"char password[] = "@@";"#,
            r#"#define API_TOKEN "@@""#,
            "const stripeSecret = `@@`",
            r#"PASSWORD = """@@""""#,
            r#"password = "a\"@@""#,
            r#"os.environ["STRIPE_KEY"] = "@@""#,
            r#"os.environ.get("SECRET_KEY", "@@")"#,
            "process.env.JWT_SECRET || '@@'",
            "ENV['API_TOKEN'] ||= '@@'",
            r#"$env:GITHUB_TOKEN = "@@""#,
            r#"api.key <- "@@""#,
            r#"System.setProperty("db.password", "@@")"#,
            r#"{"auths": {"a": {"auth": "@@"}}}"#,
            r#"{\"refreshToken\":\"@@\"}"#,
            r#"{"Authorization": "Basic @@"}"#,
            "auth: { user: 'a', pass: '@@' }",
            "spring.datasource.password=@@",
            "Server=a;Password=@@;",
            "<password>@@</password>",
            r#"<add key="ApiKey" value="@@"/>"#,
            "- name: DB_PASSWORD\n  value: @@",
            "ENV API_KEY @@",
            "set -gx OPENAI_API_KEY @@",
            "API_KEY_PROD ?= @@",
            "TOKEN_2=@@",
            "const apiKey =\n  \"@@\"",
            "SECRET_KEY = (\n    \"@@\"\n)",
            "password: >-\n  @@",
            r#"stripeKey: "@@", openai_key = '@@'"#,
            "DB_PASSWORD_OLD=@@ GITHUB_PAT=@@ PASS=@@",
            "Uid=a;Pwd=@@;",
            "client-key-data: @@",
            r#"API_KEYS = ["@@"]"#,
            r#"apiKey := []byte("@@")"#,
            r#"user.setPassword("@@").apiKey("@@")"#,
            r#"get(url, auth=("admin", "@@"))"#,
            r#"<string name="api_key">@@</string>"#,
            "<key>ApiToken</key><string>@@</string>",
            "${DB_PW:-@@}",
            "requirepass @@",
            "**Password:** @@",
            "root:@@@tcp(db)/app",
            "https://@@0123456789@example.com",
        ] {
            let masked = mask(&line.replace("@@", "madeUp7"));
            assert!(masked.contains(MASK) && !masked.contains("madeUp7"), "{masked}");
        }
        assert_eq!(mask("password = 1234"), "password = ***");
        assert_eq!(mask(r#"{ apiKey: "x", port: 1 }"#), "{ apiKey: ***, port: 1 }");
    }

    #[test]
    fn counts_types_calls_and_sentences_stay() {
        for line in [
            "max_tokens = 4096",
            r#"{"maxTokens": 4096, "token_count": 3, "eos_token_id": 2}"#,
            "token = next_token(text)",
            r#"api_key = os.environ["API_KEY"]"#,
            r#"Client(api_key=os.getenv("API_KEY"))"#,
            "const apiKey = process.env.OPENAI",
            "self.password = form.password",
            "def login(password: str, token: Optional[str] = None):",
            "if token == other:",
            "use secret::Token;",
            "password: ${DB_PASSWORD}",
            "# pass 3\npass: 3, bypass = \"a\"",
            "the token is expired, and the password reset failed",
            "Password:\nnext line",
            "PWD=/home/a primary_key = true",
            "assert pem.startswith(\"-----BEGIN PRIVATE KEY-----\")\n1 failed",
            "test_reset_password: FAILED",
            "tests/test_token.py::test_sha256 FAILED",
            "POST /login 200\nmkdir -p build",
            "self.token = token; connect(password=password)",
            "pub token: TokenKind,",
            "Bearer authentication failed",
            "id-token: write",
            "key = sha256sum(data), author: 3f2a1b9c",
        ] {
            assert_eq!(mask(line), line);
        }
    }

    proptest! {
        #[test]
        fn any_text_can_be_masked(text in r#"(token|password|apiKey| is |value|é|“|”|[ :="'`\\<>/\n]){0,12}"#) {
            prop_assert!(mask(&text).len() <= text.len() * 2);
        }
    }
}
