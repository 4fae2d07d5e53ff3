//! Generates the manual's command reference from the clap definitions, and tests that the page is up to date.

use clap::{Arg, Command, CommandFactory};

use super::args::Cli;

fn describe(command: &mut Command, page: &mut String) {
    let usage = command.render_usage().to_string().replace("Usage: ", "").replace("       ", "");
    let arguments: Vec<&Arg> = command
        .get_arguments()
        .filter(|argument| !argument.is_global_set() && argument.get_id() != "help")
        .collect();
    if !command.is_subcommand_required_set() {
        let (name, about) =
            (command.get_bin_name().unwrap_or_default(), command.get_about().unwrap_or_default());
        *page += &format!("\n## `{name}`\n\n{about}.\n\n```\n{usage}\n```\n");
        *page += if arguments.is_empty() { "" } else { "\n| Argument | Meaning |\n|---|---|\n" };
    }
    for argument in arguments {
        let short = argument.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
        let choices: Vec<String> =
            argument.get_possible_values().iter().map(|value| format!("`{}`", value.get_name())).collect();
        let mut help = argument.get_help().unwrap_or_default().to_string();
        if argument.get_action().takes_values() {
            help.extend((!choices.is_empty()).then(|| format!(": {}", choices.join(", "))));
            help.extend(
                argument
                    .get_default_values()
                    .iter()
                    .map(|value| format!(" [default: `{}`]", value.display())),
            );
        }
        *page += &format!("| `{short}{argument}` | {help} |\n");
    }
    command
        .get_subcommands_mut()
        .filter(|inner| !inner.is_hide_set() && inner.get_name() != "help")
        .for_each(|inner| describe(inner, page));
}

#[test]
fn the_command_reference_is_current() {
    let mut command = Cli::command();
    command.build();
    let mut page = format!(
        "# Commands\n\n{}\n\nEvery command takes `--json`; [scripting.md](scripting.md) has the values and the exit codes.\n",
        command.get_after_help().unwrap()
    );
    describe(&mut command, &mut page);
    expect_test::expect_file!["../../../docs/commands.md"].assert_eq(&page);
}
