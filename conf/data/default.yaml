# Whatever the workdir holds, or else the bundled sample.
corpus: null
qa: null
