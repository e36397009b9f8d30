//! The server, through its sockets, on the small models under `fixtures/`. A test whose name starts
//! with `s` and a number is that scenario of docs/serving.md.

/// Makes two tests of a function that takes a family: for our templates, and for published ones.
macro_rules! in_every_family {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::families::Family;

            #[test]
            fn own_templates() {
                Family::OWN.into_iter().for_each(super::$test);
            }

            #[test]
            #[ignore = "needs PLAIT_LLAMA_CPP and PLAIT_TRL"]
            fn published_templates() {
                Family::PUBLISHED.into_iter().for_each(super::$test);
            }
        }
    )*};
}

mod answers;
mod apis;
mod asks;
mod cache;
mod calls;
mod desk;
mod families;
mod guards;
mod load;
mod text;
