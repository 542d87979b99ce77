//! `walroute completions`.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{Ending, output};
use crate::Result;

/// Print a shell's completions
#[derive(Args)]
#[command(after_help = "Examples:
  walroute completions bash > ~/.local/share/bash-completion/completions/walroute
  walroute completions fish > ~/.config/fish/completions/walroute.fish")]
pub struct Arguments {
    /// The shell
    shell: Shell,
}

pub fn execute(arguments: Arguments) -> Result<Ending> {
    let (mut command, mut script) = (super::Arguments::command(), Vec::new());
    clap_complete::generate(arguments.shell, &mut command, "walroute", &mut script);
    output::write(&script).map(|()| Ending::Done)
}
