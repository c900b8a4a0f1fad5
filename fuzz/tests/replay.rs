//! The seeds are sound, and no input that was ever found to do harm does so again.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use esker_fuzz::{TARGETS, retire};

static PANICS: AtomicUsize = AtomicUsize::new(0);

#[test]
fn seeds_are_accepted_and_findings_are_harmless() {
    // A node's task would otherwise panic unnoticed.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, Relaxed);
        report(panic);
    }));
    let mut refused = Vec::new();
    for target in &TARGETS {
        for (number, seed) in (target.seeds)().iter().enumerate() {
            let shown = || format!("{} {number}: {}", target.name, seed.escape_ascii());
            refused.extend((!(target.run)(seed)).then(shown));
            retire();
        }
    }
    assert!(refused.is_empty(), "{refused:#?}");
    for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("findings")).unwrap() {
        let path = file.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        let target = TARGETS.iter().find(|target| name.starts_with(target.name)).unwrap();
        eprintln!("replaying {name}");
        (target.run)(&fs::read(&path).unwrap());
        retire();
    }
    assert_eq!(PANICS.load(Relaxed), 0);
}
