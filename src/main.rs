//! The `walroute` command.

fn main() -> std::process::ExitCode {
    walroute::command_line()
}
