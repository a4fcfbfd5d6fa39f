from zero_jax._cli import main

main()
