mod capture;
mod peer;
