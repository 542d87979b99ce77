//! Runs a pipeline inside a Rust program, until it has caught up or Ctrl-C is pressed.
//!
//! `cargo run --example embedded -- shop.toml`

use walroute::Pipeline;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = std::env::args().nth(1).ok_or("name an expression file")?;
    let pipeline = Pipeline::from_file(file)?.until_caught_up();
    let stop = async {
        let _ = tokio::signal::ctrl_c().await;
    };
    let task = tokio::spawn(async move { pipeline.run(stop).await });
    let summary = task.await??;
    println!(
        "{} records, {} dead letters",
        summary.records, summary.dead_letters
    );
    Ok(())
}
