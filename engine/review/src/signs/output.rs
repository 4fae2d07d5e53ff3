//! Decides whether a command passed. If the exit code is unknown or comes from another program, the output decides.

use belay_base::risk::Outline;

use super::super::episode::Act;

const SUMMARY_LINES: usize = 10;

pattern!(
    VERDICT_FAILED = r"\b[1-9]\d* (tests? |specs? |checks? )?(failed|failing|failures?|errors?|offenses?)\b|(?i:\b(failures|errors|failed)[:=] *[1-9])"
    r"|^(FAIL|FAILED|FAILURES!|not ok)\b|--- FAIL|test result: FAILED|BUILD FAIL|^[#ℹ] fail [1-9]|\*\*\* .*Error|\btests? (FAILED|failed)\b"
);
pattern!(
    VERDICT_PASSED = r"\b\d+ (tests? |specs? |checks? )?(passed|passing)\b|test result: ok|^(OK|PASS|PASSED)\b|^ok\s|\b0 failures\b"
    r"|Failures: 0|BUILD SUCCESS|^[#ℹ] fail 0|(?i:\b(tests?|checks?) passed\b)"
);
pattern!(
    ERROR = r"^(?i:error|fatal)\b|: (?i:(fatal )?error)\b|\berror TS\d|^\s*\d+:\d+\s+error\b|^npm (ERR!|error)|^Traceback \(|panicked at|^panic:"
    r"|^(E\s+)?[A-Za-z0-9_.:]*(Error|Exception)\b|^\[ERROR\]|command not found|: not found$|Permission denied|Segmentation fault"
    r"|No such file or directory|Connection refused|^curl: \(\d|undefined reference|aborted!|^\S+:\d+:\d+: [A-Za-z]|\bFAILED\b|(?i:\bfailed to\b)"
);
pattern!(
    TEST_SUMMARY = r"\b\d+ (tests? )?(passed|passing|failed)\b|test result: |\bRan \d+ tests?\b|(?i:\ball tests passed\b)"
);
pattern!(
    VOLATILE = r"\d+([.:]\d+)* ?(ms|s|sec|seconds?|m)\b|\d+(:\d+){2}\S*|0x[0-9a-f]+|\d{4}-\d\d-\d\d\S*|(?i:pid|seed)\W+\d+|/tmp/\S+|\(\d+\)"
);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome<'a> {
    Passed,
    Failed {
        /// The line of output that best shows the failure.
        sign: &'a str,
        /// Whether the line's exit code was 0 or came from another program, as after a pipe.
        is_hidden: bool,
    },
    Unknown,
}

impl<'a> Outcome<'a> {
    pub(super) fn of(act: &'a Act, outline: &Outline, is_check: bool) -> Self {
        let Some(output) = act.output.as_deref() else { return Self::Unknown };
        // Skip the lines of tests that passed, since a test's name may contain words such as "failed".
        let lines = || {
            output
                .lines()
                .rev()
                .filter(|line| !line.trim_start().starts_with(['✓', '✔']) && !line.ends_with("... ok"))
        };
        let verdict = lines().find(|line| VERDICT_FAILED.is_match(line));
        let (has_passed, error) =
            (lines().any(|line| VERDICT_PASSED.is_match(line)), lines().find(|line| ERROR.is_match(line)));
        let is_masked = (outline.has_pipe && !act.line.contains("pipefail"))
            || (outline.ignores_status && !act.line.contains("set -e"));
        // The code under test may log words of failure too. A passing summary far below those words overrules them.
        let is_overruled = || {
            lines().take_while(|line| Some(*line) != verdict).nth(SUMMARY_LINES).is_some()
                && lines().take(SUMMARY_LINES).any(|line| VERDICT_PASSED.is_match(line))
        };
        let verdict = verdict.filter(|_| act.exit_code != Some(0) || is_masked || !is_overruled());
        let sign = verdict.or(error.filter(|_| !has_passed));
        match (act.exit_code, sign) {
            (Some(code), _) if code != 0 && is_check && is_masked && has_passed && verdict.is_none() => {
                Self::Passed
            }
            (Some(code), _) if code != 0 => Self::Failed {
                sign: verdict.or(error).or(lines().find(|line| !line.trim().is_empty())).unwrap_or_default(),
                is_hidden: false,
            },
            _ if outline.is_read_only => Self::Passed,
            (_, Some(sign)) if is_masked || act.exit_code.is_none() || (is_check && verdict.is_some()) => {
                Self::Failed { sign, is_hidden: is_masked }
            }
            _ if is_check && is_masked && act.line.contains("||") && !has_passed => Self::Unknown,
            _ => Self::Passed,
        }
    }

    pub(super) fn sign(self) -> Option<&'a str> {
        if let Self::Failed { sign, .. } = self { Some(sign) } else { None }
    }
}

pub(super) fn has_test_summary(output: &str) -> bool {
    TEST_SUMMARY.is_match(output)
}

/// Returns `output` without the times, addresses and ids that differ between two runs of the same failure.
pub(super) fn stable(output: &str) -> String {
    VOLATILE.split(output).map(|part| &output[part.range()]).collect()
}
