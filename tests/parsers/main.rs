//! The fuzz targets' bodies, run over the inputs in `inputs/`: the seeds that fuzzing starts from,
//! and every input that ever broke a parser. A target passes if nothing panics.

mod access;
mod commands;
mod filters;
mod records;
mod rewrite;
mod sql;
mod stored;
mod twins;
mod values;
mod wal;
mod wire;

macro_rules! replay {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            let dir = concat!("tests/parsers/inputs/", stringify!($target));
            for entry in std::fs::read_dir(dir).expect(dir) {
                let path = entry.unwrap().path();
                println!("{}", path.display());
                let input = std::fs::read(path).unwrap();
                for length in (0..=input.len()).rev().step_by(1 + input.len() / 20) {
                    $target::run(&input[..length]);
                }
            }
        }
    )*};
}

replay!(
    access, commands, filters, records, rewrite, sql, stored, twins, values, wal, wire
);
