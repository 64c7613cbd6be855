from nodevet.cli import main

main()
