mod matching;
mod networks;
