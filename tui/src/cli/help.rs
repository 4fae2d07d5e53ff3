//! `belay --help` lists the commands by task. clap alone can only put them in one list.

use clap::{Command, CommandFactory};

use super::args::Cli;

const TASKS: [(&str, &str); 9] = [
    ("Get started", "init status demo doctor setup"),
    ("Run work", "agent explore exec shell ps watch checkpoint"),
    ("Take work back", "undo redo rewind restore"),
    ("See what changed", "step diff blame history search ls cat log trace"),
    ("Review an agent's work", "run comment review bisect eval"),
    ("Manage sandboxes", "sandbox secret fork apply cp image"),
    ("Share history", "remote push pull export import"),
    ("Look after the store", "prune forget check"),
    ("Connect other tools", "hook mcp shell-init completions"),
];

/// Builds the clap command with its help grouped by task. This is slower than the plain one, which hooks use.
pub(super) fn grouped() -> Command {
    let whole = Cli::command();
    let list = |(task, names): (&'static str, &str)| {
        let commands = names.split(' ').filter_map(|name| whole.find_subcommand(name));
        let mut group = Command::new("belay")
            .disable_help_flag(true)
            .disable_help_subcommand(true)
            .max_term_width(110)
            .subcommand_help_heading(task)
            .help_template("{all-args}")
            .subcommands(commands.zip(0..).map(|(command, order)| command.clone().display_order(order)));
        format!("{}\n", group.render_help().ansi())
    };
    let (lists, style) = (TASKS.map(list).concat(), *whole.get_styles().get_header());
    whole.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{lists}{style}Options:{style:#}\n{{options}}{{after-help}}"
    ))
}

#[test]
fn the_help_lists_each_command_once() {
    let help = grouped().render_help().to_string();
    for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
        assert_eq!(help.matches(&format!("\n  {} ", command.get_name())).count(), 1, "{command} in\n{help}");
    }
}
